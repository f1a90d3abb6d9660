// The rollout browser: filters, the groups that pass them, and one group's completions side by side.

const LIST_PAGE = 100;
const filters = byId("filters").elements;

const within = (value, low, high) =>
  (low.value === "" || value >= low.valueAsNumber) && (high.value === "" || value <= high.valueAsNumber);

function episodeMatches(episode) {
  const { lowReward, highReward, highBound, changed, faulty } = filters;
  if (lowReward.value !== "" || highReward.value !== "") {
    if (episode.reward == null || !within(episode.reward, lowReward, highReward)) return false;
    if (highBound.value === "to below" && episode.reward === highReward.valueAsNumber) return false;
  }
  if (faulty.checked && !episode.notes.some((note) => note.startsWith("verifier"))) return false;
  return !changed.checked || episode.versions.length > 1;
}

const groupMatches = (group) =>
  within(group.step, filters.firstStep, filters.lastStep) &&
  (filters.dataset.selectedIndex < 1 || group.dataset === filters.dataset.value) &&
  [group.outcome, ""].includes(filters.outcome.value) &&
  group.episodes.some(episodeMatches);

function meanReward(group) {
  const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward != null);
  return rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
}

const outcomeOf = (group) => (group.reason ? `${group.outcome}: ${group.reason}` : group.outcome);

// A completion that was cut off is no fault, and seldom why its group was filtered.
const NOTE_CLASSES = { correct: "tag good", truncated: "tag muted" };

function markedText(pieces) {
  const parts = pieces.flatMap(([version, piece], index) =>
    index ? [element("span", "change", `v${version}`), element("span", "piece later", piece)] : [element("span", "piece", piece)],
  );
  return element("pre", "", ...parts);
}

function turnByTurn(episode) {
  const turns = episode.turns.map(([role, name, pieces]) => {
    const speaker = element("span", "muted", `${role} ${name}`.trim());
    return element("div", role === "assistant" ? "turn" : "turn added", speaker, markedText(pieces));
  });
  return element("div", "turns", ...turns);
}

function episodeCard(episode) {
  const versions = episode.versions.map((version) => `v${version}`).join(" → ");
  const facts = element(
    "div",
    "facts",
    element("b", "", episode.reward == null ? "no reward" : `reward ${figure(episode.reward)}`),
    ...episode.notes.map((note) => element("span", NOTE_CLASSES[note] ?? "tag bad", note)),
  );
  if (episode.parts.length > 1) {
    facts.append(element("span", "muted", episode.parts.map(([name, score]) => `${name} ${figure(score)}`).join(", ")));
  }
  const body = episode.turns.length ? turnByTurn(episode) : markedText(episode.pieces);
  const footer = element("span", "muted", `${count(episode.tokens)} tokens`, versions && `, weights ${versions}`);
  return element("div", episodeMatches(episode) ? "episode" : "episode faded", facts, body, footer);
}

function showGroup(group, button) {
  document.querySelector("#groups .chosen")?.classList.remove("chosen");
  button.classList.add("chosen");
  const prompt = [...group.messages, ["expects", group.truth]].flatMap(([role, content]) => [
    element("span", "muted", role),
    element("pre", "", content),
  ]);
  const isLong = group.episodes.some((episode) => episode.tokens > 100 || episode.turns.length);
  byId("group").replaceChildren(
    element("h3", "", `Step ${count(group.step)}, group ${group.id} `, element("span", "muted", `${outcomeOf(group)} · ${group.promptId}`)),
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
    element("span", "facts", element("b", "", `step ${count(group.step)}`), element("span", "dots", ...dots)),
    element("span", "excerpt", group.messages.at(-1)?.[1].slice(0, 200) ?? group.promptId),
    element("span", "muted", `${outcomeOf(group)}, mean reward ${figure(meanReward(group))}`),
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
  const chosen = filters.dataset.selectedIndex > 0 ? datasets.indexOf(filters.dataset.value) : -1;
  filters.dataset.replaceChildren(new Option("any"), ...datasets.map((name) => new Option(name || "(unnamed)", name)));
  filters.dataset.selectedIndex = chosen + 1;
  listGroups();
}

filters.run.append(...RUNS.map((run, index) => new Option(run.name, index)));
filters.run.parentElement.hidden = RUNS.length < 2;
byId("filters").oninput = (event) => (event.target === filters.run ? chooseRun() : listGroups());
byId("filters").onchange = (event) => event.target.tagName === "SELECT" && byId("filters").oninput(event);
byId("filters").onsubmit = () => false;
byId("filters").hidden = byId("browser").hidden = RUNS.every((run) => !run.rollouts.steps);
chooseRun();
// A browser may put back the controls' values after this script has run, as when Back is pressed.
addEventListener("pageshow", () => setTimeout(chooseRun));
