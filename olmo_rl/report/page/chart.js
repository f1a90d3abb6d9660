// One chart. All charts share a cursor and a zoom. A legend shows only values that were measured, each at its own step.

const PRINT_SIZE = { width: 350, height: 150 };
const AXIS = { stroke: "#858c99", font: "11px system-ui", grid: { stroke: "#858c9926", width: 1 }, ticks: { show: false } };
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

const charts = new Set();
let zoom = null; // The first and last step in view, or null for all.

function setZoom(range) {
  zoom = range;
  charts.forEach((chart) => chart.redraw());
}

const smoothingWindow = () => byId("smoothing").valueAsNumber;

// The mean of the steps around each one, so that smoothing does not shift a curve.
function smooth(steps, values) {
  const reach = (smoothingWindow() - 1) / 2;
  return values.map((_, i) => {
    let [sum, n] = [0, 0];
    for (let j = Math.max(0, i - reach); j <= Math.min(values.length - 1, i + reach); j++) {
      if (Math.abs(steps[j] - steps[i]) <= reach) [sum, n] = [sum + values[j], n + 1];
    }
    return sum / n;
  });
}

// A line has `run`, `label`, `colour`, `dash`, `steps`, `values` and `notFinite` (steps). It may have `low` and `high`, the
// ends of an interval, and `smooths`. In uPlot it is three series: its values, and those two or the smoothed curve.
class Chart {
  constructor(parent, title, lines) {
    this.lines = lines;
    this.holder = element("div", "plot");
    this.at = element("span", "muted at");
    this.note = element("span", "smoothed");
    this.readouts = lines.map(() => element("b", ""));
    this.ownSteps = lines.map(() => element("span", ""));
    this.legend = element("div", "legend", ...lines.map((line, index) => this.legendEntry(line, index)), this.note);
    this.card = element("div", "panel chart", element("h3", "", element("span", "title", title), this.at), this.holder, this.legend);
    parent.append(this.card);

    this.plot = new uPlot(this.options(), this.data(), this.holder);
    this.plot.over.addEventListener("dblclick", () => setZoom(null));
    this.observer = new ResizeObserver(() => this.fit());
    this.observer.observe(this.holder);
    charts.add(this);
  }

  legendEntry(line, index) {
    const key = element("i", line.dash ? "dashed" : "");
    key.style.borderColor = line.colour;
    const name = [RUNS.length > 1 && line.run.name, line.label].filter(Boolean).join(", ");
    return element("span", "", key, name, " ", this.readouts[index], this.ownSteps[index]);
  }

  options() {
    const series = [{}];
    const bands = [];
    for (const line of this.lines) {
      const hidden = { show: false };
      const style = { stroke: line.colour, width: line.dash ? 1.2 : 1.8, dash: line.dash ?? [], spanGaps: true };
      const points = { show: Boolean(line.low) || line.steps.length < 8, size: 6, stroke: line.colour, fill: line.colour };
      // Under a smoothed curve the measured one stays, paler, so that no spike is hidden.
      series.push({ ...style, points, stroke: () => (this.isSmoothed(line) ? `${line.colour}55` : line.colour) });
      if (line.low) {
        const end = { stroke: `${line.colour}55`, width: 1, spanGaps: true, points: { show: line.steps.length < 2, size: 4 } };
        bands.push({ series: [series.length + 1, series.length], fill: `${line.colour}22` });
        series.push({ ...end }, { ...end });
      } else {
        series.push({ ...style, points: hidden }, { points: hidden });
      }
    }
    const marked = this.lines.flatMap((line) => line.notFinite);
    return {
      width: this.holder.clientWidth,
      height: this.holder.clientHeight,
      series,
      bands,
      scales: {
        x: { time: false, range: (plot) => zoom ?? wholeRange([plot.data[0][0], plot.data[0].at(-1), ...marked]) },
        y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(Math.min(0, low), high, 0.05, true) : [0, 1]) },
      },
      axes: [
        { ...AXIS, size: 24, incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map(count) },
        { ...AXIS, size: 50, values: (_, ticks) => ticks.map(figure) },
      ],
      legend: { show: false },
      // The pointer is shared by step. A drag is not left to uPlot, which would zoom only the charts that exist now.
      cursor: { y: false, points: { show: false }, drag: { setScale: false }, sync: { key: "step", filters: { pub: isHover } } },
      hooks: {
        setCursor: [(plot) => this.showValues(plot)],
        setSelect: [(plot) => this.zoomToSelection(plot)],
        draw: [(plot) => this.showValues(plot), (plot) => this.drawMarks(plot)],
      },
    };
  }

  isSmoothed(line) {
    return Boolean(line.smooths) && smoothingWindow() > 1;
  }

  data() {
    const tables = this.lines.map((line) => {
      const none = line.steps.map(() => null);
      if (line.low) return [line.steps, line.values, line.low, line.high];
      return [line.steps, line.values, this.isSmoothed(line) ? smooth(line.steps, line.values) : none, none];
    });
    return uPlot.join(tables);
  }

  showValues(plot) {
    const hovered = plot.cursor.left >= 0 ? hoveredStep(plot, this.lines) : null;
    // Under the pointer the legend is shorter, and must not shrink: the charts below would move away from the pointer.
    if (hovered == null) this.legend.style.minHeight = "";
    else this.legend.style.minHeight ||= `${this.legend.offsetHeight}px`;
    this.at.textContent = hovered == null ? "" : `step ${count(hovered)}`;
    this.lines.forEach((line, index) => {
      // With no pointer, each line's last value in view.
      const row = hovered == null ? line.steps.findLastIndex(isInView) : line.steps.indexOf(hovered);
      let text = line.notFinite.includes(hovered) ? "not finite" : figure(line.values[row]);
      if (line.low && row >= 0) text += ` (${figure(line.low[row])} to ${figure(line.high[row])})`;
      this.readouts[index].textContent = text;
      this.ownSteps[index].textContent = hovered == null && row >= 0 ? ` at step ${count(line.steps[row])}` : "";
    });
    const isSmoothed = this.lines.some((line) => this.isSmoothed(line));
    this.note.textContent = isSmoothed ? `Bold lines are smoothed over ${smoothingWindow()} steps; figures are not.` : "";
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    ctx.save();
    ctx.font = `bold ${13 * devicePixelRatio}px system-ui`;
    [ctx.textAlign, ctx.textBaseline, ctx.lineWidth] = ["center", "top", devicePixelRatio];
    ctx.setLineDash([2 * devicePixelRatio, 3 * devicePixelRatio]);
    for (const line of this.lines) {
      ctx.fillStyle = line.colour;
      line.notFinite.filter(isInView).forEach((step) => ctx.fillText("×", plot.valToPos(step, "x", true), bbox.top));
    }
    for (const run of new Set(this.lines.map((line) => line.run))) {
      for (const step of run.resumes) {
        const x = plot.valToPos(step + 0.5, "x", true);
        if (x < bbox.left || x > bbox.left + bbox.width) continue;
        ctx.strokeStyle = run.colour;
        ctx.beginPath();
        ctx.moveTo(x, bbox.top);
        ctx.lineTo(x, bbox.top + bbox.height);
        ctx.stroke();
      }
    }
    ctx.restore();
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width < 5) return;
    const range = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    setZoom(range);
  }

  redraw() {
    this.plot.setData(this.data());
  }

  fit(size = { width: this.holder.clientWidth, height: this.holder.clientHeight }) {
    this.plot.batch(() => this.plot.setSize(size)); // At once: a page is printed before any later task runs.
  }

  remove() {
    charts.delete(this);
    this.observer.disconnect();
    this.plot.destroy();
    this.card.remove();
  }
}

const isHover = (type) => type === "mousemove" || type === "mouseleave";

const isInView = (step) => zoom == null || (step >= zoom[0] && step <= zoom[1]);

function wholeRange(steps) {
  const known = steps.filter((step) => step != null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  return high > low ? [low, high] : [low - 1, low + 1];
}

// The step under the pointer, or a sparse chart's nearest one that is within a few pixels. Where several steps share a
// pixel, it is the one that stands out most, or a spike could be seen but not pointed at.
function hoveredStep(plot, lines) {
  const distance = (step) => Math.abs(plot.valToPos(step, "x") - plot.cursor.left);
  const nearest = plot.data[0][plot.cursor.idx];
  let hovered = nearest != null && distance(nearest) < 12 ? nearest : Math.round(plot.posToVal(plot.cursor.left, "x"));
  let furthest = 0;
  for (const line of lines) {
    const marked = line.notFinite.find((step) => distance(step) <= 1.5);
    if (marked != null) return marked;
    const rows = [...line.steps.keys()].filter((row) => distance(line.steps[row]) <= 1.5);
    const middle = rows.map((row) => line.values[row]).sort((a, b) => a - b)[rows.length >> 1];
    for (const row of rows.length > 2 ? rows : []) {
      const away = Math.abs(line.values[row] - middle);
      if (away > furthest) [hovered, furthest] = [line.steps[row], away];
    }
  }
  return hovered;
}

addEventListener("beforeprint", () => {
  charts.forEach((chart) => chart.fit(PRINT_SIZE));
  document.querySelectorAll("details:not([open])").forEach((details) => {
    details.open = true;
    addEventListener("afterprint", () => (details.open = false), { once: true });
  });
});
addEventListener("afterprint", () => charts.forEach((chart) => chart.fit()));
