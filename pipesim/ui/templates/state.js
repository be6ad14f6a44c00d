// The page's state, which the address holds, and every way to change it.

const ADVICE_DELAY_MS = 400; // so that a run of changes starts no search for each
const state = { scenario: "", good: "", pinned: "", pinned_label: "", label: "", notes: "" };
const result = element("result");
let unanswered = []; // changes since `state.scenario`; each request carries them all
let adviceTimer;

function change(assignments, pasted = "") {
  unanswered.push(...assignments);
  return refresh("pushState", pasted);
}

function replaceState(parts, how = "pushState") {
  Object.assign(state, parts);
  unanswered = [];
  return refresh(how);
}

function record(how) {
  const parts = Object.entries(state).filter(([name, text]) => text && (name !== "good" || text !== state.scenario));
  const address = `#${new URLSearchParams(parts)}`;
  if (address !== location.hash) history[how](null, "", address);
}

async function refresh(how, pasted = "") {
  result.ariaBusy = true;
  clearTimeout(adviceTimer);
  ["advice", "verify", "launch"].forEach(cancel);
  try {
    const { response, signal } = await ask("step", { ...state, changes: unanswered, pasted });
    const answer = await response.json();
    signal.throwIfAborted();
    unanswered = [];
    Object.assign(state, { scenario: answer.scenario, good: answer.good, notes: answer.notes?.join("\n") ?? state.notes });
    record(how);
    if (pasted && answer.error?.key !== "pasted") element("paste").open = false;
    await show(answer);
    if (signal.aborted) return;
  } catch (error) {
    if (error.name === "AbortError") return;
    showProblem({ key: pasted && "pasted", problem: error.message });
    showHeadline(error.message, true);
  }
  requestAnimationFrame(() => running.step?.signal.aborted || (result.ariaBusy = false));
}

// Replace the result, and keep what the reader had: focus, place, open folds and the plans.
async function show(answer) {
  const focused = document.activeElement.id;
  const anchor = result.contains(document.activeElement) && element(focused)?.getBoundingClientRect().top;
  const folds = [...result.querySelectorAll("#breakdown details")].map((fold) => fold.open);
  const height = result.querySelector("#timeline")?.style.height;
  const lasting = ["planning", "launch-choice"].map(element);
  element("spare").append(...lasting);
  result.innerHTML = answer.html || '<div data-place-for="planning"></div>';
  for (const part of lasting) result.querySelector(`[data-place-for="${part.id}"]`)?.append(part);
  result.querySelectorAll("#breakdown details").forEach((fold, place) => (fold.open = folds[place]));
  result.classList.toggle("stale", answer.error !== null);
  element("notes").replaceChildren(...state.notes.split("\n").filter(Boolean).map((note) => make("li", {}, note)));
  fillForm(answer);
  if (answer.error) {
    const { key, problem } = answer.error;
    showHeadline(`${answer.html ? "Showing the last result that worked. " : ""}${key && `${key}: `}${problem}`, true);
  } else showHeadline(element("verdict").textContent, element("verdict").matches(".bad"));
  if (!answer.html) return;
  [element("timeline").style.height, element("memory").style.height] = [height, `${MEMORY_HEIGHT + AXIS}px`];
  view.label = state.label;
  adviceTimer = setTimeout(() => errand("advice", { good: state.good }, "advised"), ADVICE_DELAY_MS);
  await explore();
  if (anchor !== false && element(focused)) {
    element(focused).focus({ preventScroll: true });
    scrollBy(0, element(focused).getBoundingClientRect().top - anchor);
  }
}

function showHeadline(text, isBad) {
  Object.assign(element("headline"), { textContent: text, title: text, className: isBad ? "bad" : "" });
}

// What the result's own buttons change is the scenario on show, not a later one that failed.
function changeShown(assignments) {
  if (state.good !== state.scenario) [state.scenario, unanswered] = [state.good, []];
  change(assignments);
}

function moveLayers(button) {
  const holder = button.closest("[data-split]");
  const { key, first, counts } = (holder.split ??= JSON.parse(holder.dataset.split));
  const { from, to, rule } = button.dataset;
  if (!rule && !counts[from]) return;
  if (!rule) [counts[from], counts[to]] = [counts[from] - 1, counts[to] + 1];
  state.label = view.label;
  changeShown([...first, `${key}=${rule ?? JSON.stringify(counts)}`]);
}

function showResult() {
  document.querySelector("main").focus({ preventScroll: true });
  result.scrollIntoView();
}

const ACTIONS = {
  "#skip": showResult,
  "#import": () => element("pasted").value.trim() && change([], element("pasted").value),
  "#pin": () => replaceState({ pinned: state.good, pinned_label: view.label }),
  "#unpin": () => replaceState({ pinned: "", pinned_label: "" }),
  "#plan": plan,
  "#verify": verify,
  "#launch": launch,
  "[data-times]": scale,
  "[data-copy]": copy,
  "[data-split] button": moveLayers,
  "[data-scenario]": ({ dataset: { scenario } }) => {
    showResult();
    replaceState({ scenario, label: "" });
  },
  "[data-set]": ({ dataset }) => {
    showResult();
    state.label = dataset.label;
    changeShown(JSON.parse(dataset.set));
  },
  "#explorer .tabs button": (tab) => {
    state.label = tab.textContent;
    record("replaceState");
  },
  'a[href="#assumptions"]': () => element("assumptions").scrollIntoView(),
};

document.addEventListener("click", (event) => {
  const selector = Object.keys(ACTIONS).find((each) => event.target.closest(each));
  if (!selector) return;
  event.preventDefault();
  ACTIONS[selector](event.target.closest(selector));
});

function followAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  replaceState(Object.fromEntries(Object.keys(state).map((name) => [name, given.get(name) ?? ""])), "replaceState");
}

addEventListener("popstate", followAddress);
followAddress();
