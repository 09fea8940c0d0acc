// Makes the plots, and connects the page's controls to them. All the plots share one range of steps.
"use strict";

let charts = [];
let heatMap = null;
let views = [];
let xRange = null;
const plots = () => (heatMap ? [...charts, heatMap] : charts);

function wholeRange() {
  const parts = runs.filter((run) => run.shown).flatMap((run) => [run, ...run.abandoned]);
  const curves = parts.flatMap((part) => Object.values(part.curves)).filter((curve) => curve.size);
  const end = Math.max(1, ...curves.map((curve) => curve.x.at(-1))) * 1.01;
  return { start: control("log-x").checked ? Math.min(end / 10, ...curves.map((curve) => curve.x[0] || 1)) : 0, end };
}

function resetZoom() {
  xRange.setv(wholeRange());
}

// Shows the abandoned steps, with as many before and after them.
function zoomTo({ x, curves }) {
  const whole = wholeRange();
  const last = curves.lr.x.at(-1);
  xRange.setv({ start: Math.max(whole.start, x - (last - x)), end: Math.min(whole.end, last + (last - x)) });
}

// BokehJS cannot change an axis's scale, so the plots are made again.
async function drawAll(keepZoom) {
  const range = keepZoom ? { start: xRange.start, end: xRange.end } : wholeRange();
  for (const view of views) view.remove();
  xRange = new Bokeh.Range1d(range);
  charts = [...document.querySelectorAll(".curves figure:has(.plot)")].map((figure) => new Chart(figure, xRange));
  heatMap = control("layers") && new HeatMap(control("layers"), xRange);
  // A zoom sets its own chart's other axis too, just after this one, so fitting waits for that.
  const fitAll = () => queueMicrotask(() => plots().forEach((plot) => (plot.fit(), plot.hideValues())));
  for (const end of ["start", "end"]) xRange.properties[end].change.connect(fitAll);
  const page = new Bokeh.Document();
  for (const { plot } of plots()) page.add_root(plot);
  const made = await Bokeh.embed.add_document_standalone(page, document.body, plots().map((plot) => plot.element));
  views = [...made.roots];
  for (const plot of plots()) plot.view = views.find((view) => view.model === plot.plot);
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
for (const button of document.querySelectorAll("button[data-recovery]")) {
  button.addEventListener("click", () => {
    const { run } = button.closest("[data-run]").dataset;
    const steps = runs[run].abandoned.find(({ number }) => number === +button.dataset.recovery);
    if (steps.layers) {
      control("measured-steps").value = `${run} ${steps.number}`;
      heatMap.update();
    }
    zoomTo(steps);
    charts.find((chart) => chart.abandoned.some((series) => series.run === runs[run])).element.scrollIntoView({ block: "center" });
  });
}
// What a tap has shown stays until something else is touched.
document.addEventListener("pointerdown", ({ target }) => {
  for (const plot of plots()) if (!plot.element.contains(target)) plot.hideValues();
});
control("layers")?.addEventListener("change", () => heatMap.update());
control("smoothing").addEventListener("input", () => charts.forEach((chart) => chart.update()));
control("log-x").addEventListener("change", () => redraw(false));
control("log-y").addEventListener("change", () => redraw(true));
control("reset").addEventListener("click", resetZoom);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw(true));
Bokeh.logger.set_level("warn");
redraw(false);
