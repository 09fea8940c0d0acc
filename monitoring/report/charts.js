// Draws the report's curves with BokehJS. Users' text only ever goes into `textContent`.
"use strict";

const { by, runs } = JSON.parse(document.getElementById("data").textContent);
const control = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
const precise = (value) => (value >= 1e4 ? compact.format(value) : String(+value.toPrecision(5)));
// Where tokenizers differ, the training loss has a numbered chart for each.
const SMOOTHED = /^(loss( \d+)?|grad_norm|tokens_per_second)$/;
const MOST_DOTS = 60;

function unpack(text, size) {
  const { buffer } = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return Array.from(buffer.byteLength > 4 * size ? new Float64Array(buffer) : new Float32Array(buffer));
}

for (const run of runs) {
  run.shown = true;
  for (const curve of Object.values(run.curves)) {
    for (const name of ["x", "mean", "low", "high"]) curve[name] = unpack(curve[name], curve.size);
  }
}

// The window is centred and shrinks at the ends, so that smoothing neither delays a curve nor moves its last value.
function smoothed(values, radius) {
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((value, index) => {
    const reach = Math.min(radius, index, values.length - 1 - index);
    return reach ? (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1) : value;
  });
}

function nearest(xs, x) {
  return xs.reduce((best, each, index) => (Math.abs(each - x) < Math.abs(xs[best] - x) ? index : best), 0);
}

function line(text, keyColour) {
  const row = document.createElement("div");
  if (keyColour) row.appendChild(Object.assign(document.createElement("span"), { className: "key" })).style.background = keyColour;
  row.append(text);
  return row;
}

class Chart {
  constructor(figure, xRange) {
    this.key = figure.dataset.curve;
    this.element = figure.querySelector(".plot");
    this.readout = figure.querySelector(".readout");
    this.isLog = control("log-y").checked;
    this.plot = this.newPlot(xRange);
    this.series = runs.filter((run) => run.curves[this.key]?.size).map((run) => this.draw(run));
    this.plot.on_event("mousemove", (event) => this.point(event));
    this.plot.on_event("tap", (event) => this.point(event));
    this.plot.on_event("mouseleave", () => (this.readout.hidden = true));
    this.plot.on_event("doubletap", resetZoom);
    this.update();
  }

  newPlot(xRange) {
    const plot = Bokeh.Plotting.figure({
      x_range: xRange,
      y_range: new Bokeh.Range1d({ start: 1, end: 2 }),
      x_axis_type: control("log-x").checked ? "log" : "linear",
      y_axis_type: this.isLog ? "log" : "linear",
      x_axis_label: by,
      sizing_mode: "stretch_both",
      tools: [],
      toolbar_location: null,
      min_border_right: 16,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
    });
    // On a phone, one finger must still scroll the page.
    const [drag, pinch] = [new Bokeh.BoxZoomTool({ dimensions: "width" }), new Bokeh.WheelZoomTool({ dimensions: "width" })];
    const isTouch = matchMedia("(pointer: coarse)").matches;
    plot.add_tools(isTouch ? pinch : drag, new Bokeh.CrosshairTool({ dimensions: "height", line_color: colour("quiet") }));
    plot.toolbar.setv(isTouch ? { active_scroll: pinch } : { active_drag: drag });
    for (const axis of [...plot.below, ...plot.left]) {
      axis.setv({ axis_line_color: colour("rule"), major_tick_line_color: colour("rule"), minor_tick_line_color: null });
      axis.setv({ major_label_text_color: colour("quiet"), axis_label_text_color: colour("quiet"), axis_label_text_font_style: "normal" });
      axis.formatter = new Bokeh.BasicTickFormatter();
      axis.formatter.doFormat = (ticks) => ticks.map(precise);
      axis.ticker.desired_num_ticks = 5;
    }
    for (const grid of plot.center) if (grid instanceof Bokeh.Grid) grid.grid_line_color = colour("rule");
    return plot;
  }

  draw(run) {
    const curve = run.curves[this.key];
    const source = new Bokeh.ColumnDataSource({ data: { x: [], y: [], low: [], high: [] } });
    const [x, y, low, high] = ["x", "y", "low", "high"].map((field) => ({ field }));
    const parts = [
      this.plot.varea({ x, y1: low, y2: high, source, fill_color: run.colour, fill_alpha: 0.16 }),
      this.plot.line({ x, y, source, line_color: run.colour, line_width: 1.5 }),
    ];
    const hasDots = curve.size <= (SMOOTHED.test(this.key) || this.key === "lr" ? 1 : MOST_DOTS);
    if (hasDots) parts.push(this.plot.scatter({ x, y, source, size: 5, color: run.colour }));
    for (const mark of run.marks) {
      const line_dash = ["amendment", "rollback"].includes(mark.kind) ? "dashed" : "dotted";
      parts.push(new Bokeh.Span({ location: mark.x, dimension: "height", line_color: run.colour, line_dash, line_width: 1.5 }));
      this.plot.add_layout(parts.at(-1));
    }
    return { run, curve, source, parts };
  }

  get shown() {
    return this.series.filter(({ run }) => run.shown);
  }

  update() {
    const strength = SMOOTHED.test(this.key) ? control("smoothing").value / 100 : 0;
    // A logarithmic axis has no place for zero.
    const placed = (values) => (this.isLog ? values.map((value) => (value > 0 ? value : NaN)) : values);
    for (const { run, curve, source, parts } of this.series) {
      const y = smoothed(curve.mean, Math.ceil(strength ** 2 * curve.size * 0.1));
      const [low, high] = [[curve.low, Math.min], [curve.high, Math.max]].map(([ends, pick]) => ends.map((end, i) => pick(end, y[i])));
      source.data = { x: curve.x, y: placed(y), low: placed(low), high: placed(high) };
      for (const part of parts) part.visible = run.shown;
    }
    this.fit();
  }

  // The values' axis follows what is in view.
  fit() {
    const { start, end } = this.plot.x_range;
    let [least, most] = [Infinity, -Infinity];
    for (const { x, low, high } of this.shown.map(({ source }) => source.data)) {
      x.forEach((at, i) => {
        if ((x[i + 1] ?? at) < start || (x[i - 1] ?? at) > end) return;
        if (low[i] < least) least = low[i];
        if (high[i] > most) most = high[i];
      });
    }
    if (least > most) return;
    const margin = this.isLog ? Math.max((most / least) ** 0.04, 1.01) : 0.04 * (most - least || Math.abs(most) || 1);
    this.plot.y_range.setv(this.isLog ? { start: least / margin, end: most * margin } : { start: least - margin, end: most + margin });
  }

  point({ x, sx }) {
    const { start, end } = this.plot.x_range;
    const rows = [];
    for (const { run, curve, source } of x >= start && x <= end ? this.shown : []) {
      const index = nearest(curve.x, x);
      const range = curve.low[index] < curve.high[index] ? ` (${precise(curve.low[index])} to ${precise(curve.high[index])})` : "";
      const value = Number.isNaN(source.data.y[index]) ? curve.mean[index] : source.data.y[index];
      const place = Math.round(curve.x[index]).toLocaleString("en");
      rows.push(line(`${run.name}: ${precise(value)}${range} at ${by === "step" ? `step ${place}` : `${place} tokens`}`, run.colour));
      for (const mark of run.marks) if (Math.abs(mark.x - x) < (end - start) / 60) rows.push(line(`${mark.kind}: ${mark.text}`));
    }
    this.readout.replaceChildren(...rows);
    this.readout.hidden = !rows.length;
    Object.assign(this.readout.style, sx < this.element.clientWidth / 2 ? { left: "", right: 0 } : { left: "50px", right: "" });
  }
}

let charts = [];
let views = [];
let xRange = null;

function wholeRange() {
  const curves = runs.filter((run) => run.shown).flatMap((run) => Object.values(run.curves)).filter((curve) => curve.size);
  const end = Math.max(1, ...curves.map((curve) => curve.x.at(-1))) * 1.01;
  return { start: control("log-x").checked ? Math.min(end / 10, ...curves.map((curve) => curve.x[0] || 1)) : 0, end };
}

function resetZoom() {
  xRange.setv(wholeRange());
}

// BokehJS cannot change an axis's scale, so the charts are made again.
async function drawAll(keepZoom) {
  const range = keepZoom ? { start: xRange.start, end: xRange.end } : wholeRange();
  for (const view of views) view.remove();
  xRange = new Bokeh.Range1d(range);
  charts = [...document.querySelectorAll("figure:has(.plot)")].map((figure) => new Chart(figure, xRange));
  // A zoom sets its own chart's other axis too, just after this one, so fitting waits for that.
  const fitAll = () => queueMicrotask(() => charts.forEach((chart) => chart.fit()));
  for (const end of ["start", "end"]) xRange.properties[end].change.connect(fitAll);
  const page = new Bokeh.Document();
  for (const chart of charts) page.add_root(chart.plot);
  const made = await Bokeh.embed.add_document_standalone(page, document.body, charts.map((chart) => chart.element));
  views = [...made.roots];
}

let drawn = Promise.resolve();
const redraw = (keepZoom) => (drawn = drawn.then(() => drawAll(keepZoom)));

for (const box of document.querySelectorAll("input[data-run]")) {
  box.addEventListener("change", () => {
    runs[box.dataset.run].shown = box.checked;
    for (const part of document.querySelectorAll(`[data-run="${box.dataset.run}"]:not(input)`)) part.hidden = !box.checked;
    charts.forEach((chart) => chart.update());
  });
}
control("smoothing").addEventListener("input", () => charts.forEach((chart) => chart.update()));
control("log-x").addEventListener("change", () => redraw(false));
control("log-y").addEventListener("change", () => redraw(true));
control("reset").addEventListener("click", resetZoom);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw(true));
Bokeh.logger.set_level("warn");
redraw(false);
