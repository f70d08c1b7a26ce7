// The review of an audit's suspects. Decisions outlast a reload in the browser's storage, and leave it as a CSV file.
const cards = [...document.querySelectorAll("#suspects .card")];
const other = document.getElementById("other");
const undoable = [];
let decisions = new Map(), current = 0, isSaved = true, isStored = true;
try {
  decisions = new Map(JSON.parse(localStorage.getItem(STORAGE_KEY)));
} catch {
  isStored = false;
}

function paint(number) {
  const [action, label] = decisions.get(PATHS[number]) ?? ["", ""];
  cards[number].dataset.action = action;
  cards[number].querySelector(".verdict").textContent = { accept: "Accepted", relabel: `Now ${label}`, drop: "Dropped" }[action] ?? "";
}

function count() {
  document.getElementById("progress").textContent = `${decisions.size} decided`;
}

function go(number, scroll = true) {
  if (!cards.length) return;
  cards[current].classList.remove("current");
  current = Math.max(0, Math.min(number, cards.length - 1));
  cards[current].classList.add("current");
  if (scroll) cards[current].scrollIntoView({ block: "nearest" });
}

function record(number, decision) {
  // The image and the time let `fastnoisy relabel` tell another data set's decisions, and outdated ones.
  if (decision) decisions.set(PATHS[number], [decision[0], decision[1], IMAGE_IDS[number], `t${Date.now()}`]);
  else decisions.delete(PATHS[number]);
  isSaved = false;
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...decisions]));
  } catch {
    isStored = false;
  }
  paint(number);
  count();
}

function decide(label) {
  if (!cards.length) return;
  undoable.push([current, decisions.get(PATHS[current])]);
  record(current, label === null ? ["drop", ""] : [label === GIVEN[current] ? "accept" : "relabel", label]);
  go(current + 1);
}

function undo() {
  if (!undoable.length) return;
  const [number, before] = undoable.pop();
  record(number, before);
  go(number);
}

function save() {
  // An apostrophe keeps a spreadsheet from running a cell as a formula. `fastnoisy relabel` takes it off again.
  const cell = (text) => `"${(/^'*\s*[=+\-@\t\r]/.test(text) ? "'" + text : text).replaceAll('"', '""')}"`;
  const lines = [...decisions].map(([path, decision]) => [path, ...decision].map(cell).join(",") + "\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffpath,action,label,image_id,decided\n", ...lines], { type: "text/csv" }));
  link.download = "decisions.csv";
  link.click();
  isSaved = true;
}

const columns = () => getComputedStyle(document.getElementById("suspects")).gridTemplateColumns.split(" ").length;
const keys = new Map(Object.entries({
  a: () => decide(GIVEN[current]),
  r: () => decide(SUGGESTED[current]),
  d: () => decide(null),
  l: () => other.focus(),
  u: undo,
  s: save,
  arrowright: () => go(current + 1),
  arrowleft: () => go(current - 1),
  arrowdown: () => go(current + columns()),
  arrowup: () => go(current - columns()),
}));

function chooseOther() {
  const typed = other.value.trim().toLowerCase();
  const fitting = CLASSES.includes(other.value) ? [other.value] : CLASSES.filter((name) => name.toLowerCase() === typed);
  if (!fitting.length && typed) fitting.push(...CLASSES.filter((name) => name.toLowerCase().startsWith(typed)));
  if (fitting.length !== 1) {
    other.setCustomValidity(fitting.length ? "Several classes start like this." : "There is no such class.");
    other.reportValidity();
    return;
  }
  other.value = "";
  other.blur();
  decide(fitting[0]);
}

document.addEventListener("keydown", (event) => {
  if (event.target === other) {
    other.setCustomValidity("");
    if (event.key === "Enter") chooseOther();
    if (event.key === "Escape") other.blur();
  } else if (!event.ctrlKey && !event.metaKey && !event.altKey && keys.has(event.key.toLowerCase())) {
    event.preventDefault();
    if (!event.repeat || event.key.startsWith("Arrow")) keys.get(event.key.toLowerCase())();
  }
});
for (const button of document.querySelectorAll("[data-key]")) button.addEventListener("click", keys.get(button.dataset.key));
cards.forEach((card, number) => {
  card.addEventListener("click", () => go(number, false));
  paint(number);
});
addEventListener("beforeunload", (event) => {
  if (!isSaved && !isStored) event.preventDefault();
});
go(0, false);
count();
