// Asking the server, and the slow work whose answers arrive as lines of progress.

const running = {}; // by name, what would cancel each request under way

// Ask, in place of an earlier request of the same name, whose answer can then never arrive.
async function ask(name, body) {
  cancel(name);
  const { signal } = (running[name] = new AbortController());
  const text = JSON.stringify(body);
  if (new Blob([text]).size > document.body.dataset.mostBytes) throw new Error("This is over the limit of 1 MiB; use `pipesim import`.");
  const response = await fetch(name, { method: "POST", body: text, signal }).catch((error) => {
    throw signal.aborted ? error : new Error("pipesim does not answer; start `pipesim ui` again, with the same --port.");
  });
  if (response.status === 429) throw new Error("pipesim is busy with other pages; try again in a moment.");
  if (!response.ok) throw new Error(`pipesim failed (${response.status}); its terminal says why.`);
  return { response, signal };
}

function cancel(name) {
  running[name]?.abort();
  delete running[name];
}

async function errand(name, body, target, progress = () => {}) {
  try {
    const { response, signal } = await ask(name, body);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", piece; !(piece = await reader.read()).done; ) {
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      signal.throwIfAborted();
      for (const message of lines.map((line) => JSON.parse(line))) {
        if ("share" in message) progress(message);
        if ("html" in message) element(target).innerHTML = message.html;
      }
    }
  } catch (error) {
    if (error.name === "AbortError") return false;
    element(target).replaceChildren(make("p", { className: "problem", role: "alert" }, error.message));
  }
  return true;
}

let isPlanning = false;

function showPlanning(now, text) {
  isPlanning = now;
  element("plan").textContent = now ? "Cancel" : "Find the best layout";
  element("plan-status").textContent = text;
  element("progress").hidden = !now;
  element("progress").removeAttribute("value");
}

async function plan() {
  if (isPlanning) {
    cancel("plan");
    return showPlanning(false, "Cancelled.");
  }
  showPlanning(true, "");
  element("plans").replaceChildren();
  const kept = [...element("kept").querySelectorAll(":checked")].map((box) => box.value);
  const progress = ({ share }) => (element("progress").value = share);
  if (await errand("plan", { scenario: state.scenario, kept }, "plans", progress)) showPlanning(false, "");
}

function verify() {
  element("verified").replaceChildren(make("p", { className: "muted" }, "Running each schedule on the twin…"));
  errand("verify", { good: state.good }, "verified");
}

const launch = () => errand("launch", { good: state.good, label: view.label, to: element("format").value }, "launched");

async function copy(button) {
  const source = element(button.dataset.copy);
  getSelection().selectAllChildren(source); // so that Ctrl-C works where the clipboard is refused
  await navigator.clipboard.writeText(source.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
