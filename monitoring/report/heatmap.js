// One statistic of one run, as a cell for each layer and measured step. It zooms with the curves.
"use strict";

// Viridis grows evenly lighter, so it reads without colour vision. Its darkest end is left out, for a dark page's sake.
const PALETTE = Bokeh.Palettes.viridis(256).slice(20).map((rgba) => `#${(rgba >>> 8).toString(16).padStart(6, "0")}`);
// The first and the last updates of a run are tiny, so the scale starts above this share of the cells.
const LOW_OUTLIERS = 0.02;
// A diverged step may be 1e30, so the scale ends at most this many times above the value that nine in ten cells stay under.
const MOST_ABOVE_USUAL = 1000;
const ROW_PIXELS = 22;
const [LEAST_PIXELS, MOST_PIXELS, AXIS_PIXELS] = [130, 400, 55];
const MOST_LABELS = 20;
const LONGEST_LABEL = 14;
const [LETTER_PIXELS, TICK_PIXELS] = [6.5, 16];

const isOnScale = (value) => value > 0 && value < NOT_FINITE;
const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))];
const sortedOnScale = (values) => Float64Array.from(values.filter(isOnScale)).sort();

// The columns of a map, each with its values by the name of the layer.
function columnsOf(layers, statistic) {
  const figure = layers?.figures[statistic];
  if (!figure) return [];
  return layers.x.map((x, column) => {
    const values = new Map(figure.names.map((name, row) => [name, figure.values[column * figure.names.length + row]]));
    return { x, count: layers.counts[column], values };
  });
}

// Abandoned steps are shown after the steps that led to them, so that it can be seen what grew.
function chosenColumns() {
  const [number, recovery] = control("measured-steps").value.split(" ").map(Number);
  const statistic = control("statistic").value;
  const run = runs[number];
  const columns = columnsOf(run.layers, statistic);
  const steps = run.abandoned.find((each) => each.number === recovery);
  if (!steps) return { columns };
  const abandoned = columnsOf(steps.layers, statistic).map((column) => ({ ...column, isAbandoned: true }));
  return { columns: [...columns.filter(({ x }) => x <= steps.x), ...abandoned], wentBackTo: steps.x };
}

// A column reaches halfway to its neighbours, but not across the step that a recovery went back to.
function edgesOf(columns, wentBackTo) {
  const between = columns.slice(1).map((column, index) => {
    const before = columns[index];
    return column.isAbandoned && !before.isAbandoned ? wentBackTo : (before.x + column.x) / 2;
  });
  const [first, last] = [columns[0].x, columns.at(-1).x];
  const beyond = (x, inner) => Math.abs(x - (inner ?? x * 0.95));
  return [Math.max(first - beyond(first, between[0]), first / 2), ...between, last + beyond(last, between.at(-1))];
}

class HeatMap extends Plot {
  constructor(figure, xRange) {
    super(figure, xRange, false);
    const sides = Object.fromEntries(["left", "right", "top", "bottom"].map((field) => [field, { field }]));
    const noCells = () => new Bokeh.ColumnDataSource({ data: { left: [], right: [], top: [], bottom: [], height: [] } });
    this.finite = noCells();
    this.notFinite = noCells();
    this.mapper = new Bokeh.LinearColorMapper({ palette: PALETTE, low: 0, high: 1 });
    const shade = { field: "height", transform: this.mapper };
    // The outline closes the seams between cells.
    this.plot.quad({ ...sides, source: this.finite, fill_color: shade, line_color: shade });
    const hatching = { hatch_pattern: "/", hatch_color: colour("alarm"), hatch_scale: 6, hatch_weight: 2 };
    this.plot.quad({ ...sides, source: this.notFinite, fill_color: colour("page"), line_color: null, ...hatching });
    this.mark = new Bokeh.Span({ location: 1, dimension: "height", line_color: colour("alarm"), line_width: 2 });
    this.plot.add_layout(this.mark);
    for (const grid of this.plot.center) if (grid instanceof Bokeh.Grid) grid.visible = false;
    // With room for any of the labels, the steps stay where they are when another statistic is chosen.
    const figures = runs.flatMap((run) => [run, ...run.abandoned]).flatMap(({ layers }) => Object.values(layers?.figures ?? {}));
    const longest = figures.flatMap(({ names }) => names).reduce((most, name) => Math.max(most, name.length), 0);
    this.plot.min_border_left = Math.ceil(Math.min(longest, LONGEST_LABEL) * LETTER_PIXELS) + TICK_PIXELS;
    figure.querySelector(".colours").style.background = `linear-gradient(to right, ${PALETTE.join()})`;
    this.update();
  }

  update() {
    const { columns, wentBackTo } = chosenColumns();
    this.columns = columns;
    this.names = [...new Set(columns.flatMap(({ values }) => [...values.keys()]))];
    this.edges = columns.length ? edgesOf(columns, wentBackTo) : [];
    this.isRelative = control("relative").checked;
    this.medians = this.names.map((name) => this.medianOf(name));

    const cells = columns.flatMap(({ values }, column) =>
      this.names.map((name, row) => ({ ...this.boxOf(column, row), value: this.scaled(values.get(name), row) })),
    );
    this.cells = cells;
    const table = (some) => Object.fromEntries(["left", "right", "top", "bottom"].map((side) => [side, some.map((cell) => cell[side])]));
    const finite = cells.filter(({ value }) => value < NOT_FINITE);
    this.finite.data = { ...table(finite), height: finite.map(({ value }) => Math.log(Math.max(value, Number.MIN_VALUE))) };
    this.notFinite.data = table(cells.filter(({ value }) => value >= NOT_FINITE));
    control("not-finite").hidden = !this.notFinite.data.left.length;
    this.mark.setv({ visible: wentBackTo !== undefined, location: wentBackTo ?? 1 });
    this.labelRows();
    this.hideValues();
    this.fit();
  }

  // Abandoned steps are compared with the steps before them, if there are any.
  medianOf(name) {
    const kept = this.columns.filter(({ isAbandoned }) => !isAbandoned);
    return quantile(sortedOnScale((kept.length ? kept : this.columns).map(({ values }) => values.get(name))), 0.5) ?? 1;
  }

  scaled(value, row) {
    return this.isRelative && value < NOT_FINITE ? value / this.medians[row] : value;
  }

  // The first layer is at the top.
  boxOf(column, row) {
    return { left: this.edges[column], right: this.edges[column + 1], top: 0.5 - row, bottom: -0.5 - row };
  }

  labelRows() {
    const { names } = this;
    const every = Math.ceil(names.length / MOST_LABELS);
    const rows = [...names.keys()].filter((row) => row === names.length - 1 || (row % every === 0 && row + every < names.length));
    const short = (name) => (name.length > LONGEST_LABEL ? `…${name.slice(1 - LONGEST_LABEL)}` : name);
    const formatter = new Bokeh.BasicTickFormatter();
    formatter.doFormat = (ticks) => ticks.map((tick) => short(names[-tick] ?? ""));
    this.plot.left[0].setv({ ticker: new Bokeh.FixedTicker({ ticks: rows.map((row) => -row) }), formatter });
    this.plot.y_range.setv({ start: 0.5 - Math.max(names.length, 1), end: 0.5 });
    this.element.style.height = `${Math.min(Math.max(names.length * ROW_PIXELS, LEAST_PIXELS), MOST_PIXELS) + AXIS_PIXELS}px`;
  }

  // The colours follow what is in view.
  fit() {
    const { start, end } = this.plot.x_range;
    const values = sortedOnScale(this.cells.filter(({ left, right }) => right > start && left < end).map(({ value }) => value));
    const label = (sign, value) => `${sign}${precise(+value.toPrecision(3))}${this.isRelative ? "×" : ""}`;
    if (!values.length) {
      control("scale-low").textContent = control("scale-high").textContent = "";
      return;
    }
    const low = quantile(values, LOW_OUTLIERS);
    // One value alone still needs a scale with a width.
    const high = Math.max(Math.min(values.at(-1), quantile(values, 0.9) * MOST_ABOVE_USUAL), low * 1.01);
    this.mapper.setv({ low: Math.log(low), high: Math.log(high) });
    control("scale-low").textContent = label(values[0] < low ? "≤ " : "", low);
    control("scale-high").textContent = label(values.at(-1) > high ? "≥ " : "", high);
  }

  valuesAt(x, y, reach) {
    if (!this.columns.length || x < this.edges[0] - reach || x > this.edges.at(-1) + reach) return { rows: [] };
    const column = Math.max(this.edges.slice(0, -1).findLastIndex((edge) => edge <= x), 0);
    const row = Math.min(Math.max(Math.round(-y), 0), this.names.length - 1);
    const { x: at, count, values, isAbandoned } = this.columns[column];
    const value = values.get(this.names[row]) ?? NaN;
    const where = count > 1 ? `, the largest of ${count} around ${place(at)}` : ` at ${place(at)}`;
    const rows = [line(`${this.names[row]}: ${Number.isNaN(value) ? "not measured" : precise(value)}${where}`)];
    if (this.isRelative && value < NOT_FINITE) rows.push(line(`${precise(+this.scaled(value, row).toPrecision(3))} times its median`));
    if (isAbandoned) rows.push(line("Abandoned", colour("abandoned")));
    return { rows, cursor: this.boxOf(column, row) };
  }
}
