// The rollout browser: filters, the groups that pass them, and one group's completions side by side.

const LIST_PAGE = 100;
const filters = byId("filters").elements;

const within = (value, low, high) =>
  (low.value === "" || value >= low.valueAsNumber) && (high.value === "" || value <= high.valueAsNumber);

const episodeMatches = (episode) =>
  within(episode.reward, filters.lowReward, filters.highReward) && (!filters.changed.checked || episode.pieces.length > 1);

const groupMatches = (group) =>
  within(group.step, filters.firstStep, filters.lastStep) &&
  (filters.dataset.selectedIndex < 1 || group.dataset === filters.dataset.value) &&
  [group.outcome, ""].includes(filters.outcome.value) &&
  group.episodes.some(episodeMatches);

const meanReward = (group) => group.episodes.reduce((sum, episode) => sum + episode.reward, 0) / group.episodes.length;

const markedText = (pieces) =>
  pieces.flatMap(([version, piece], index) =>
    index ? [element("span", "change", `v${version}`), element("span", "piece later", piece)] : [element("span", "piece", piece)],
  );

const turnByTurn = (messages) =>
  messages.map(([role, name, pieces]) =>
    element(
      "span",
      role === "assistant" ? "turn" : "turn added",
      element("span", "speaker muted", `${role} ${name}`.trim()),
      ...markedText(pieces),
    ),
  );

function episodeCard(episode) {
  const versions = episode.pieces.flatMap(([version]) => (version == null ? [] : [`v${version}`])).join(" → ");
  const text = episode.messages ? turnByTurn(episode.messages) : markedText(episode.pieces);
  const facts = element(
    "div",
    "facts",
    element("b", "", `reward ${figure(episode.reward)}`),
    ...episode.notes.map((note) => element("span", `tag ${note === "correct" ? "good" : "bad"}`, note)),
  );
  const footer = element("span", "muted", `${count(episode.tokens)} tokens`, versions && `, weights ${versions}`);
  return element("div", episodeMatches(episode) ? "episode" : "episode faded", facts, element("pre", "", ...text), footer);
}

function showGroup(group, button) {
  document.querySelector("#groups .chosen")?.classList.remove("chosen");
  button.classList.add("chosen");
  const prompt = [...group.messages, ["expects", group.truth]].flatMap(([role, content]) => [
    element("span", "muted", role),
    element("pre", "", content),
  ]);
  const isLong = group.episodes.some((episode) => episode.tokens > 100);
  byId("group").replaceChildren(
    element("h3", "", `Step ${count(group.step)}, group ${group.id} `, element("span", "muted", `${group.outcome} · ${group.promptId}`)),
    element("div", "prompt", ...prompt),
    element("div", isLong ? "episodes long" : "episodes", ...group.episodes.map(episodeCard)),
  );
  for (const mark of filters.changed.checked ? document.querySelectorAll(".piece:first-child + .change") : []) {
    mark.parentElement.scrollTop = mark.offsetTop - 100;
  }
}

function groupButton(group) {
  const dots = group.episodes.map((episode) => element("i", episode.notes.includes("correct") ? "right" : ""));
  const button = element(
    "button",
    "group",
    element("span", "facts", element("b", "", `step ${count(group.step)}`), element("span", "dots", ...dots.slice(0, 16))),
    element("span", "excerpt", group.messages.at(-1)?.[1].slice(0, 200) ?? group.promptId),
    element("span", "muted", `${group.outcome}, mean reward ${figure(meanReward(group))}`),
  );
  button.onclick = () => showGroup(group, button);
  return button;
}

function appendGroups(groups) {
  byId("groups").append(...groups.slice(0, LIST_PAGE).map(groupButton));
  if (groups.length <= LIST_PAGE) return;
  const more = byId("groups").appendChild(element("button", "more", "Show more"));
  more.onclick = () => {
    more.remove();
    appendGroups(groups.slice(LIST_PAGE));
  };
}

function listGroups() {
  const { groups, steps } = RUNS[filters.run.value].rollouts;
  const matching = groups.filter(groupMatches).reverse();
  const held = [...new Set(groups.map((group) => group.step))];
  let message = `${count(matching.length)} of ${count(groups.length)} groups, latest first.`;
  if (held.length < steps && !held.some((step) => within(step, filters.firstStep, filters.lastStep))) {
    const wanted = Number(filters.firstStep.value || filters.lastStep.value);
    const [nearest] = held.sort((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted));
    message = `The sample holds none of these steps. The nearest that it holds is ${nearest}.`;
  }
  byId("matches").textContent = message;
  byId("groups").replaceChildren();
  byId("group").replaceChildren(element("p", "muted", "No group to show."));
  appendGroups(matching);
  byId("groups").firstChild?.click();
}

function chooseRun() {
  const { groups, episodes, steps, marksAreExact } = RUNS[filters.run.value].rollouts;
  const shown = groups.reduce((sum, group) => sum + group.episodes.length, 0);
  const stepsShown = new Set(groups.map((group) => group.step)).size;
  const scope =
    shown < episodes || stepsShown < steps
      ? `A sample of ${count(shown)} of the ${count(episodes)} episodes: whole groups, drawn at random from ` +
        `${count(stepsShown)} of the ${count(steps)} steps. The charts and the audit cover the whole run.`
      : `All ${count(shown)} episodes.`;
  const caveat = marksAreExact ? "" : " The marks where weights changed are approximate: the tokenizer was not at hand.";
  byId("sampling").textContent = steps ? scope + caveat : "This run has no rollouts.";
  const datasets = [...new Set(groups.map((group) => group.dataset))].sort();
  filters.dataset.replaceChildren(new Option("any"), ...datasets.map((name) => new Option(name || "(unnamed)", name)));
  listGroups();
}

filters.run.append(...RUNS.map((run, index) => new Option(run.name, index)));
filters.run.parentElement.hidden = RUNS.length < 2;
byId("filters").oninput = (event) => (event.target === filters.run ? chooseRun() : listGroups());
byId("filters").onchange = (event) => event.target.tagName === "SELECT" && byId("filters").oninput(event);
byId("filters").onsubmit = () => false;
byId("filters").hidden = byId("browser").hidden = RUNS.every((run) => !run.rollouts.steps);
chooseRun();
