// The charts. A run has one colour everywhere; a chart's second metric is dashed.

// A title, then one or two lines: a metric's name or a function of the row, with a label if there are two.
const TRAINING_CHARTS = [
  ["Completion length, tokens", ["val/sequence_lengths", "mean"], ["val/sequence_lengths_max", "longest"]],
  ["Entropy", ["policy/entropy_avg"]],
  ["Share of tokens clipped", ["policy/clipfrac_avg", "policy"], ["val/rho_clipfrac", "sampler"]],
  ["Staleness, steps", ["batch/staleness_mean", "mean"], ["batch/staleness_max", "most"]],
  ["Share of completions truncated", [(get) => 1 - get("val/stop_rate")]],
  ["Share of groups filtered", [(get) => get("batch/filtered_prompts") / get("batch/total_prompts")]],
  ["Log-prob gap, sampler to learner", ["debug/vllm_vs_local_logprob_diff_mean"]],
  ["Gradient norm", ["optim/grad_norm"]],
];
const TIME_CHARTS = [
  ["Seconds a step", ["time/total", "in all"], ["time/trainer_waiting_for_data", "waiting"]],
  ["Seconds of rollout work a step", ["time/generation", "generating"], ["time/reward", "scoring"]],
  ["Tokens sampled a second", ["tokens_per_second"]],
  ["Share with a weight change", ["batch/multi_version_share"]],
];
const redraws = [];

function series(run, metric) {
  const compute = typeof metric === "string" ? (get) => get(metric) : metric;
  const points = run.metrics.step.map((step, row) => [step, compute((name) => run.metrics[name]?.[row] ?? NaN)]);
  const known = points.filter(([, value]) => Number.isFinite(value));
  return [known.map(([step]) => step), known.map(([, value]) => value)];
}

// The mean of the steps around each one, so that smoothing does not shift a curve.
function smooth([steps, values]) {
  const reach = (byId("smoothing").valueAsNumber - 1) / 2;
  const means = values.map((_, i) => {
    let [sum, n] = [0, 0];
    for (let j = Math.max(0, i - reach); j <= Math.min(values.length - 1, i + reach); j++) {
      if (Math.abs(steps[j] - steps[i]) <= reach) [sum, n] = [sum + values[j], n + 1];
    }
    return sum / n;
  });
  return [steps, means];
}

// Each line has `run`, `label`, `dashed`, and `table()`: its steps and values, then optionally an interval's two ends.
function addChart(parent, title, lines) {
  if (!lines.length) return null;
  const holder = element("div", "plot");
  const legend = element("div", "legend");
  const card = element("div", "panel chart", element("h3", "", element("span", "title", title)), holder, legend);
  parent.append(card);

  const options = [{}];
  const bands = [];
  const readouts = lines.map(({ run, label, dashed, table }) => {
    const [column, [steps, , interval]] = [options.length, table()];
    const points = { show: Boolean(interval) || steps.length < 8, size: 6, fill: run.colour };
    options.push({ stroke: run.colour, width: dashed ? 1.2 : 1.8, dash: dashed ? [5, 4] : [], points });
    if (interval) {
      const end = { stroke: `${run.colour}55`, width: 1, points: { show: steps.length < 2, size: 4 } };
      options.push({ ...end }, { ...end });
      bands.push({ series: [column + 2, column + 1], fill: `${run.colour}22` });
    }
    const [key, value] = [element("i", dashed ? "dashed" : ""), element("b", "")];
    key.style.borderColor = run.colour;
    const name = label ?? (RUNS.length > 1 ? run.name : "");
    legend.appendChild(element("span", "", key, name, " ", value)).title = run.name;
    return (plot) => {
      // The value under the pointer, or else the last one.
      let row = plot.cursor.idx ?? plot.data[0].length - 1;
      while (row > 0 && plot.data[column][row] == null) row--;
      const [mid, low, high] = [0, 1, 2].map((offset) => figure(plot.data[column + offset]?.[row]));
      value.textContent = interval ? `${mid} (${low} to ${high})` : mid;
    };
  });
  const at = card.firstChild.appendChild(element("span", "muted at"));
  const showValues = (plot) => {
    readouts.forEach((readout) => readout(plot));
    at.textContent = plot.cursor.idx == null ? "" : `step ${count(plot.data[0][plot.cursor.idx])}`;
  };

  const axis = { stroke: "#858c99", font: "11px system-ui", grid: { stroke: "#858c9926", width: 1 }, ticks: { show: false } };
  const wholeSteps = [1, 2, 5].flatMap((digit) => [0, 1, 2, 3, 4, 5, 6].map((power) => digit * 10 ** power));
  const data = () => uPlot.join(lines.map((line) => line.table()));
  const plot = new uPlot(
    {
      width: holder.clientWidth,
      height: holder.clientHeight,
      series: options.map((each) => ({ ...each, spanGaps: true })),
      bands,
      scales: {
        x: { time: false, range: (_, low, high) => (high > low ? [low, high] : [low - 1, low + 1]) },
        y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(Math.min(0, low), high, 0.05, true) : [0, 1]) },
      },
      axes: [
        { ...axis, size: 24, incrs: wholeSteps.sort((a, b) => a - b), values: (_, ticks) => ticks.map(count) },
        { ...axis, size: 50, values: (_, ticks) => ticks.map(figure) },
      ],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, sync: { key: "step" } },
      hooks: { setCursor: [showValues], draw: [showValues] },
    },
    data(),
    holder,
  );
  new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height: holder.clientHeight })).observe(holder);
  redraws.push(() => plot.setData(data()));
  return card;
}

function addMetricChart(parent, [title, ...metrics]) {
  const lines = RUNS.flatMap((run) =>
    metrics.flatMap(([metric, label], index) => {
      const raw = series(run, metric);
      return raw[0].length ? [{ run, label, dashed: index > 0, table: () => smooth(raw) }] : [];
    }),
  );
  return addChart(parent, title, lines);
}

function addEvaluationChart(parent, name) {
  const lines = RUNS.filter((run) => Object.hasOwn(run.evaluations, name)).map((run) => ({
    run,
    table: () => [0, 1, 2, 3].map((column) => run.evaluations[name].map((point) => point[column])),
  }));
  addChart(parent, `Accuracy on ${name}, with 95% interval`, lines);
}

function showCharts() {
  const [headline, charts, slider, menu] = ["headline", "charts", "smoothing", "metric"].map(byId);
  const keys = (field) => [...new Set(RUNS.flatMap((run) => Object.keys(run[field])))].sort();
  const names = keys("metrics").filter((name) => name !== "step");

  slider.oninput = () => {
    byId("smoothing-steps").textContent = slider.value === "1" ? "none" : `${slider.value} steps`;
    redraws.forEach((redraw) => redraw());
  };
  slider.value = 1 + 2 * Math.floor(Math.max(...RUNS.map((run) => run.metrics.step.length)) / 200);
  slider.oninput();

  addMetricChart(headline, ["Reward", ["scores"]]);
  keys("evaluations").forEach((name) => addEvaluationChart(headline, name));
  // A run without rollouts, such as a reward model's.
  const others = RUNS.filter((run) => !run.metrics.scores).flatMap((run) => Object.keys(run.metrics));
  const ownCharts = [...new Set(others)].filter((name) => /loss|accuracy|margin/.test(name)).map((name) => [name, [name]]);
  [...ownCharts, ...TRAINING_CHARTS].forEach((chart) => addMetricChart(charts, chart));
  TIME_CHARTS.forEach((chart) => addMetricChart(byId("time-charts"), chart));
  if (!names.length) charts.append(element("p", "muted", "No step has finished yet."));

  menu.append(...names.map((name) => new Option(name, name)));
  menu.onchange = () => {
    addMetricChart(charts, [menu.value, [menu.value]])?.scrollIntoView({ block: "nearest" });
    menu.value = "";
  };
}

showCharts();
