// Which charts the page has. A run has one colour everywhere, and a chart's further metrics are dashed.

// A title, then its metrics: each a name or a function of the row, with a label if there are several.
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
const FAULT_CHART = [
  "Samples whose verifier failed",
  ["verifier/errors", "errors"],
  ["verifier/timeouts", "timeouts"],
  ["verifier/crashes", "crashes"],
];
const TIME_CHARTS = [
  ["Seconds a step", ["time/total", "in all"], ["time/trainer_waiting_for_data", "waiting"]],
  ["Seconds of rollout work a step", ["time/generation", "generating"], ["time/reward", "scoring"]],
  ["Tokens sampled a second", ["tokens_per_second"]],
  ["Share with a weight change", ["batch/multi_version_share"]],
];
// Metrics that have one member for each dataset or part of the reward. With a single member, they repeat the reward.
const FAMILIES = [
  [/^objective\/(?!verifiable_reward$)(.+)_reward$/, (name) => `Reward on ${name}`],
  [/^reward\/(.+)$/, (name) => `Score of ${name}`],
];
const MOST_IN_A_FAMILY = 12;
const DASHES = [null, [5, 4], [1.5, 3]];

function metricLine(run, [metric, label], index) {
  const line = { run, label, colour: run.colour, dash: DASHES[index], steps: [], values: [] };
  const compute = typeof metric === "string" ? (get) => get(metric) : metric;
  run.metrics.step.forEach((step, row) => {
    const value = compute((name) => (Object.hasOwn(run.metrics, name) ? (run.metrics[name][row] ?? NaN) : NaN));
    if (Number.isFinite(value)) {
      line.steps.push(step);
      line.values.push(value);
    }
  });
  line.notFinite = Object.hasOwn(run.notFinite, metric) ? run.notFinite[metric] : [];
  line.smooths = !/_(max|min)$/.test(metric); // The mean of maxima is no maximum.
  return line;
}

function addMetricChart(parent, [title, ...metrics]) {
  const lines = RUNS.flatMap((run) => metrics.map((metric, index) => metricLine(run, metric, index)));
  const drawn = lines.filter((line) => line.steps.length || line.notFinite.length);
  return drawn.length ? new Chart(parent, title, drawn) : null;
}

// Under a graded reward no sample may ever count as correct, and then only the mean reward shows what was learned.
function addEvaluationCharts(parent, name) {
  const runs = RUNS.filter((run) => Object.hasOwn(run.evaluations, name));
  const accuracies = [];
  const rewards = [];
  for (const run of runs) {
    const { steps, accuracy, low, high, meanReward } = run.evaluations[name];
    const line = { run, colour: run.colour, steps, notFinite: [] };
    accuracies.push({ ...line, values: accuracy, low, high });
    rewards.push({ ...line, values: meanReward });
  }
  const hasAccuracy = (run) => run.evaluations[name].hasAccuracy;
  if (runs.some(hasAccuracy)) new Chart(parent, `Accuracy on ${name}, with 95% interval`, accuracies);
  if (!runs.every(hasAccuracy)) new Chart(parent, `Mean reward on ${name}`, rewards);
}

function familyCharts(names) {
  return FAMILIES.flatMap(([pattern, title]) => {
    const members = names.filter((name) => pattern.test(name));
    if (members.length < 2) return [];
    return members.slice(0, MOST_IN_A_FAMILY).map((name) => [title(name.match(pattern)[1]), [name]]);
  });
}

function offerAnyMetric(names) {
  const [menu, added] = [byId("metric"), new Map()];
  menu.append(...names.map((name) => new Option(visible(name), name)));
  byId("add-chart").onsubmit = (event) => {
    event.preventDefault();
    const name = menu.value;
    if (name && !added.has(name)) {
      const chart = addMetricChart(byId("charts"), [name, [name]]);
      const remove = chart.card.firstChild.appendChild(element("button", "remove", "×"));
      remove.ariaLabel = "Remove this chart";
      remove.onclick = () => {
        chart.remove();
        added.delete(name);
      };
      added.set(name, chart);
    }
    added.get(name)?.card.scrollIntoView({ block: "nearest" });
  };
}

function showCharts() {
  const keys = (field) => [...new Set(RUNS.flatMap((run) => Object.keys(run[field])))].sort();
  const names = keys("metrics").filter((name) => name !== "step");

  byId("smoothing").oninput = () => {
    byId("smoothing-steps").textContent = smoothingWindow() === 1 ? "none" : `${smoothingWindow()} steps`;
    charts.forEach((chart) => chart.redraw());
  };
  byId("smoothing").oninput();
  addEventListener("pageshow", () => setTimeout(byId("smoothing").oninput));

  addMetricChart(byId("headline"), ["Reward", ["scores"]]);
  keys("evaluations").forEach((name) => addEvaluationCharts(byId("headline"), name));
  // A run without rollouts, such as a reward model's, shows its losses and accuracies.
  const others = new Set(RUNS.filter((run) => !run.metrics.scores).flatMap((run) => Object.keys(run.metrics)));
  const own = [...others].filter((name) => /loss|accuracy|margin/.test(name));
  // So does one with tools or turns, whose metrics no other run has.
  own.push(...names.filter((name) => /^(tools|episode)\//.test(name)));
  const hasFaults = RUNS.some((run) => FAULT_CHART.slice(1).some(([name]) => run.metrics[name]?.some(Boolean)));
  const wanted = [...familyCharts(names), ...own.map((name) => [name, [name]]), ...(hasFaults ? [FAULT_CHART] : [])];
  [...wanted, ...TRAINING_CHARTS].forEach((chart) => addMetricChart(byId("charts"), chart));
  TIME_CHARTS.forEach((chart) => addMetricChart(byId("time-charts"), chart));
  if (!names.length) byId("charts").append(element("p", "muted", "No step has finished yet."));
  offerAnyMetric(names);
}

showCharts();
