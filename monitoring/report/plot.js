// What the curves and the heat map share: the data, the axes, and the values that are shown for a pointer.
// Users' text only ever goes into `textContent`, or onto a canvas.
"use strict";

const { by, runs } = JSON.parse(document.getElementById("data").textContent);
const control = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const element = (tag, className) => Object.assign(document.createElement(tag), { className });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 });
// A value that was not finite arrives as the largest float32.
const NOT_FINITE = 3.4e38;
// From here on, a number is too large for a suffix such as T.
const LEAST_WITH_EXPONENT = 1e15;
// As in page.css.
const NARROW = "(max-width: 700px)";

function precise(value) {
  if (value >= NOT_FINITE) return "not finite";
  if (value >= LEAST_WITH_EXPONENT) return value.toExponential(2);
  return value >= 1e4 ? compact.format(value) : String(+value.toPrecision(5));
}

function place(x) {
  const number = Math.round(x).toLocaleString("en");
  return by === "step" ? `step ${number}` : `${number} tokens`;
}

function unpack(text, size) {
  const { buffer } = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return Array.from(buffer.byteLength > 4 * size ? new Float64Array(buffer) : new Float32Array(buffer));
}

for (const run of runs) {
  run.shown = true;
  for (const { curves, layers } of [run, ...run.abandoned]) {
    for (const curve of Object.values(curves)) {
      for (const name of ["x", "mean", "low", "high"]) curve[name] = unpack(curve[name], curve.size);
    }
    if (!layers) continue;
    layers.x = unpack(layers.x, layers.size);
    for (const figure of Object.values(layers.figures)) figure.values = unpack(figure.values, layers.size * figure.names.length);
  }
}

function nearest(xs, x) {
  return xs.reduce((best, each, index) => (Math.abs(each - x) < Math.abs(xs[best] - x) ? index : best), 0);
}

function line(text, keyColour) {
  const row = document.createElement("div");
  if (keyColour) row.appendChild(element("span", "key")).style.background = keyColour;
  row.append(text);
  return row;
}

// A subclass has `fit()`, which follows a zoom, and `valuesAt(x, y, reach)`, which gives the rows and the cursor to show.
class Plot {
  constructor(figure, xRange, isLog) {
    this.element = figure.querySelector(".plot");
    this.readout = element("div", "readout");
    this.cursor = element("div", "cursor");
    this.element.replaceChildren(this.readout, this.cursor);
    this.plot = this.newPlot(xRange, isLog);
    this.hideValues();

    // A finger leaves the chart as it lifts, so only a mouse may hide the values by leaving. A swipe that scrolls the
    // page is cancelled, and so never comes up. Assigning the handlers replaces those of the plot that was here before.
    const isTouch = (event) => event.pointerType === "touch";
    this.element.onpointerup = (event) => this.showValues(event);
    this.element.onpointermove = (event) => isTouch(event) || this.showValues(event);
    this.element.onpointerleave = (event) => isTouch(event) || this.hideValues();
    this.plot.on_event("doubletap", resetZoom);
  }

  newPlot(xRange, isLog) {
    const plot = Bokeh.Plotting.figure({
      x_range: xRange,
      y_range: new Bokeh.Range1d({ start: 1, end: 2 }),
      x_axis_type: control("log-x").checked ? "log" : "linear",
      y_axis_type: isLog ? "log" : "linear",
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
    if (matchMedia("(pointer: coarse)").matches) {
      const pinch = new Bokeh.WheelZoomTool({ dimensions: "width" });
      plot.add_tools(pinch);
      plot.toolbar.active_scroll = pinch;
    } else {
      const drag = new Bokeh.BoxZoomTool({ dimensions: "width" });
      plot.add_tools(drag);
      plot.toolbar.active_drag = drag;
    }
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

  showValues(event) {
    if (!this.view) return;
    const { x_scale, y_scale, bbox } = this.view.frame;
    const corner = this.element.getBoundingClientRect();
    const [sx, sy] = [event.clientX - corner.left, event.clientY - corner.top];
    // A finger is less exact than a mouse, so a tap beside the curves is taken for their nearest edge.
    const pixels = event.pointerType === "touch" ? 14 : 7;
    if (sx < bbox.left - pixels || sx > bbox.right + pixels) return this.hideValues();
    const within = Math.min(Math.max(sx, bbox.left), bbox.right);
    const x = x_scale.invert(within);
    const { rows, cursor } = this.valuesAt(x, y_scale.invert(sy), x_scale.invert(within + pixels) - x);
    if (!rows.length) return this.hideValues();

    this.readout.replaceChildren(...rows);
    const [left, right] = [cursor.left, cursor.right].map((at) => Math.min(Math.max(x_scale.compute(at), bbox.left), bbox.right));
    const [top, bottom] = [cursor.top, cursor.bottom].map((at) => y_scale.compute(at));
    Object.assign(this.cursor.style, { left: `${left}px`, width: `${right - left}px`, top: `${top}px`, height: `${bottom - top}px` });
    this.readout.hidden = this.cursor.hidden = false;
    this.placeReadout(sx < bbox.hcenter ? "right" : "left");
  }

  // Values would hide most of a phone's chart, so there they go below or above it, if the screen has room.
  placeReadout(farSide) {
    const outside = matchMedia(NARROW).matches ? ["below", "above"] : [];
    for (const side of [...outside, farSide]) {
      this.readout.dataset.side = side;
      const { top, bottom } = this.readout.getBoundingClientRect();
      if (top >= 0 && bottom <= innerHeight) return;
    }
  }

  hideValues() {
    this.readout.hidden = this.cursor.hidden = true;
  }
}
