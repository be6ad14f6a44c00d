// The form: showing a scenario in its fields, and turning an edit into the words of --set.

const form = element("settings");
const fields = [...form.querySelectorAll(".field")];
let entries = {}; // for each set of checks, the name and text of every entry of its list

const controlOf = (field) => field.querySelector("input:not([type=checkbox]), select, textarea, fieldset");

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fillForm({ written, defaults, error, ...answer }) {
  entries = answer.entries;
  for (const field of fields) {
    const [{ key }, control] = [field.dataset, controlOf(field)];
    const text = written[key] ?? "";
    const isRefused = error && !error.taken && error.key === key;
    const isBeingTyped = control === document.activeElement && control.dataset.typed;
    field.classList.toggle("changed", key in written && field.closest("#more") !== null);
    if (!control || key === "pasted" || isRefused || isBeingTyped) continue;
    if (control.matches("fieldset")) {
      for (const box of control.elements) box.checked = entries[key].some(([name]) => name === box.value);
    } else if (control.matches("select")) {
      control.querySelector(".own")?.remove();
      if (![...control.options].some(({ value }) => value === text)) control.append(make("option", { className: "own" }, text));
      control.options[0].textContent = text ? "default" : (defaults[key] ?? "default");
      control.value = text;
    } else Object.assign(control, { value: text, placeholder: defaults[key] ?? "" });
  }
  showProblem(error);
}

// Beside the field with the longest key that the error's key starts with.
function showProblem(error) {
  element("problem")?.remove();
  for (const marked of form.querySelectorAll("[aria-invalid]")) {
    for (const name of ["aria-invalid", "aria-describedby"]) marked.removeAttribute(name);
  }
  if (!error) return;
  const field = fields
    .filter(({ dataset: { key } }) => !key || `${error.key}.`.startsWith(`${key}.`))
    .reduce((best, other) => (other.dataset.key.length > best.dataset.key.length ? other : best));
  const place = error.key && error.key !== field.dataset.key ? `${error.key}: ` : "";
  const problem = make("p", { id: "problem", className: "problem", role: "alert" }, place + error.problem);
  if (error.removable) {
    const onclick = () => change([`${error.key}=`]);
    problem.append(make("button", { type: "button", onclick }, `Remove ${error.key}`));
  }
  field.append(problem);
  controlOf(field)?.setAttribute("aria-invalid", true);
  controlOf(field)?.setAttribute("aria-describedby", "problem");
  for (let fold = field.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  field.hidden = false;
  if (field.dataset.key !== "pasted") problem.scrollIntoView({ block: "nearest" });
}

function edit(control) {
  const key = control.closest(".field")?.dataset.key;
  if (!key || key === "pasted") return;
  delete control.dataset.typed;
  if (control.type !== "checkbox") return change([`${key}=${control.value}`]);
  entries[key] = entries[key].filter(([name]) => name !== control.value);
  if (control.checked) entries[key].push([control.value, control.value]);
  const texts = entries[key].map(([, text]) => text);
  change([`${key}=${texts.length ? `[${texts.join(", ")}]` : ""}`]);
}

function scale(button) {
  const control = controlOf(button.closest(".field"));
  control.value = Math.ceil((Number(control.value || control.placeholder) || 1) * button.dataset.times);
  edit(control);
}

function findSettings({ target: { value } }) {
  const words = value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const group of form.querySelectorAll(".group")) {
    const members = [...group.querySelectorAll(".field")];
    for (const field of members) {
      const about = `${field.dataset.key} ${field.title}`.toLowerCase();
      field.hidden = !words.every((word) => about.includes(word));
    }
    group.hidden = members.every((field) => field.hidden);
    group.open = words.length > 0;
  }
}

form.onsubmit = (event) => event.preventDefault();
form.oninput = ({ target }) => target.type === "text" && (target.dataset.typed = true);
form.onchange = ({ target }) => edit(target);
element("find").oninput = findSettings;
