// A chart of one metric: each run's curve with its band and its marks, and in grey the steps that were abandoned.
"use strict";

// Where tokenizers differ, the training loss has a numbered chart for each.
const SMOOTHED = /^(loss( \d+)?|grad_norm|tokens_per_second)$/;
const MOST_DOTS = 60;
// Abandoned steps may stretch the axis by this share of the height that the other curves need, and are cut off there.
const ROOM_FOR_ABANDONED = 0.5;

// The window is centred and shrinks at the ends, so that smoothing neither delays a curve nor moves its last value.
function smoothed(values, radius) {
  const sums = [0];
  for (const value of values) sums.push(sums.at(-1) + value);
  return values.map((value, index) => {
    const reach = Math.min(radius, index, values.length - 1 - index);
    return reach ? (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1) : value;
  });
}

function markStyle({ kind }, run) {
  if (kind === "recovery") return { line_color: colour("alarm"), line_alpha: 0.8, line_width: 1.5 };
  return { line_color: run.colour, line_dash: ["amendment", "rollback"].includes(kind) ? "dashed" : "dotted", line_width: 1.5 };
}

function describe(curve, index, value) {
  const range = curve.low[index] < curve.high[index] ? ` (${precise(curve.low[index])} to ${precise(curve.high[index])})` : "";
  return `${precise(value)}${range} at ${place(curve.x[index])}`;
}

class Chart extends Plot {
  constructor(figure, xRange) {
    const isLog = control("log-y").checked;
    super(figure, xRange, isLog);
    this.isLog = isLog;
    this.key = figure.dataset.curve;
    const has = ({ curves }) => curves[this.key]?.size;
    // The grey goes underneath.
    this.abandoned = runs.flatMap((run) => run.abandoned.filter(has).map((steps) => this.drawAbandoned(run, steps)));
    this.series = runs.filter(has).map((run) => this.drawRun(run));
    this.update();
  }

  draw(run, curve, ink, hasDots) {
    const source = new Bokeh.ColumnDataSource({ data: { x: [], y: [], low: [], high: [] } });
    const [x, y, low, high] = ["x", "y", "low", "high"].map((field) => ({ field }));
    const parts = [
      this.plot.varea({ x, y1: low, y2: high, source, fill_color: ink, fill_alpha: 0.16 }),
      this.plot.line({ x, y, source, line_color: ink, line_width: 1.5 }),
    ];
    if (hasDots) parts.push(this.plot.scatter({ x, y, source, size: 5, color: ink }));
    return { run, curve, source, parts };
  }

  drawRun(run) {
    const curve = run.curves[this.key];
    const series = this.draw(run, curve, run.colour, curve.size <= (SMOOTHED.test(this.key) || this.key === "lr" ? 1 : MOST_DOTS));
    for (const mark of run.marks) {
      // Under the curves, since in a long run all the abandoned steps are within the width of this line.
      const span = new Bokeh.Span({ location: mark.x, dimension: "height", level: "underlay", ...markStyle(mark, run) });
      this.plot.add_layout(span);
      series.parts.push(span);
    }
    return series;
  }

  drawAbandoned(run, { number, curves }) {
    const curve = curves[this.key];
    const series = this.draw(run, curve, colour("abandoned"), curve.size === 1);
    const arrows = new Bokeh.ColumnDataSource({ data: { x: [], y: [] } });
    const [x, y] = [{ field: "x" }, { field: "y" }];
    series.parts.push(this.plot.scatter({ x, y, source: arrows, marker: "triangle", size: 8, color: colour("abandoned") }));
    return { ...series, number, arrows };
  }

  // A logarithmic axis has no place for zero.
  placed(values) {
    return this.isLog ? values.map((value) => (value > 0 ? value : NaN)) : values;
  }

  update() {
    const strength = SMOOTHED.test(this.key) ? control("smoothing").value / 100 : 0;
    for (const { curve, source } of this.series) {
      const y = smoothed(curve.mean, Math.ceil(strength ** 2 * curve.size * 0.1));
      const [low, high] = [[curve.low, Math.min], [curve.high, Math.max]].map(([ends, pick]) => ends.map((end, i) => pick(end, y[i])));
      source.data = { x: curve.x, y: this.placed(y), low: this.placed(low), high: this.placed(high) };
    }
    for (const { run, parts } of [...this.series, ...this.abandoned]) for (const part of parts) part.visible = run.shown;
    this.fit();
  }

  // The lowest and the highest finite value in view, as heights on the axis. Null if there is none.
  extent(curves) {
    const { start, end } = this.plot.x_range;
    let [least, most] = [Infinity, -Infinity];
    for (const { x, low, high } of curves) {
      x.forEach((at, i) => {
        if ((x[i + 1] ?? at) < start || (x[i - 1] ?? at) > end) return;
        for (const value of [low[i], high[i]]) {
          if (value < NOT_FINITE && (value > 0 || !this.isLog)) [least, most] = [Math.min(least, value), Math.max(most, value)];
        }
      });
    }
    if (least > most) return null;
    return this.isLog ? [Math.log(least), Math.log(most)] : [least, most];
  }

  // The values' axis follows what is in view.
  fit() {
    const shown = (all) => all.filter(({ run }) => run.shown);
    const kept = this.extent(shown(this.series).map(({ source }) => source.data));
    const grey = this.extent(shown(this.abandoned).map(({ curve }) => curve));
    let [least, most] = kept ?? grey ?? [0, 1];
    const height = () => most - least || (this.isLog ? 0.25 : Math.abs(most)) || 1;
    if (kept && grey) [least, most] = [Math.min(least, grey[0]), Math.max(most, Math.min(grey[1], most + ROOM_FOR_ABANDONED * height()))];
    const margin = 0.04 * height();
    const value = (at) => (this.isLog ? Math.exp(at) : at);
    this.plot.y_range.setv({ start: value(least - margin), end: value(most + margin) });
    for (const series of this.abandoned) this.cutOff(series, value(most + margin / 4), value(most + 2 * margin));
  }

  // A value above `top` leaves the chart, and an arrow shows where. A canvas cannot draw a line to 1e30, so it ends at `outside`.
  cutOff({ curve, source, arrows }, top, outside) {
    const cut = (values) => this.placed(values.map((value) => (value > top ? outside : value)));
    source.data = { x: curve.x, y: cut(curve.mean), low: cut(curve.low), high: cut(curve.high) };
    const isAbove = (index) => curve.high[index] > top;
    const x = curve.x.filter((_, index) => isAbove(index) && !(isAbove(index - 1) && isAbove(index + 1)));
    arrows.data = { x, y: x.map(() => top) };
  }

  valuesAt(x, _, reach) {
    const covers = (first, last) => first - reach <= x && x <= last + reach;
    const shown = this.series.filter(({ run }) => run.shown);
    const abandoned = this.abandoned.filter(({ run, curve }) => run.shown && covers(curve.x[0], curve.x.at(-1)));
    // Of stages that lie end to end, only the one under the pointer is meant.
    const under = shown.filter(({ run }) => covers(run.curves.lr.x[0], run.curves.lr.x.at(-1)));
    const rows = [];
    for (const { run, curve, source } of under.length || abandoned.length ? under : shown) {
      const index = nearest(curve.x, x);
      const value = Number.isNaN(source.data.y[index]) ? curve.mean[index] : source.data.y[index];
      rows.push(line(`${run.name}: ${describe(curve, index, value)}`, run.colour));
    }
    for (const { run, curve, number } of abandoned) {
      const index = nearest(curve.x, x);
      const whose = runs.length > 1 ? `${run.name}, abandoned` : "Abandoned";
      rows.push(line(`${whose} in recovery ${number}: ${describe(curve, index, curve.mean[index])}`, colour("abandoned")));
    }
    for (const { run } of shown) {
      for (const mark of run.marks) if (covers(mark.x, mark.x)) rows.push(line(`${mark.kind}: ${mark.text}`));
    }
    return { rows, cursor: { left: x, right: x, top: this.plot.y_range.end, bottom: this.plot.y_range.start } };
  }
}
