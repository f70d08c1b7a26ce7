// The dialog in which a class is chosen or added, with the keyboard or the mouse.

const MOST_CHOICES = 100; // typing finds the others

class Picker {
  constructor(dialog, onChoice) {
    this.dialog = dialog;
    this.onChoice = onChoice;
    this.input = dialog.querySelector("input");
    this.choices = dialog.querySelector(".choices");
    this.newClasses = [];
    this.input.addEventListener("input", () => this.fill());
    this.input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      this.choices.querySelector(".best")?.click(); // never the button that adds a class, since a typo would add one
    });
    dialog.querySelector(".cancel").addEventListener("click", () => dialog.close());
  }

  open() {
    this.input.value = "";
    this.fill();
    this.dialog.showModal();
  }

  fill() {
    const typed = this.input.value.trim();
    const lower = typed.toLowerCase();
    const names = [...CLASSES, ...this.newClasses];
    const same = names.filter((name) => name.toLowerCase() === lower);
    const starting = names.filter((name) => name.toLowerCase().startsWith(lower));
    const containing = names.filter((name) => name.toLowerCase().includes(lower));
    const fitting = [...new Set([...same.filter((name) => name === typed), ...same, ...starting, ...containing])];
    const buttons = fitting.slice(0, MOST_CHOICES).map((name) => this.choice(name, name));
    if (typed) buttons[0]?.classList.add("best");
    if (typed && !same.length) buttons.push(this.choice(typed, `Add the class “${typed}”`));
    if (fitting.length > MOST_CHOICES) {
      buttons.push(element("p", { className: "note" }, `Type to find the other ${count(fitting.length - MOST_CHOICES)}.`));
    }
    this.choices.replaceChildren(...buttons);
  }

  choice(name, text) {
    const button = element("button", {}, text);
    button.addEventListener("click", (event) => {
      if (event.detail > 1) return; // the second half of a double click on what opened the dialog
      this.dialog.close();
      this.onChoice(name);
    });
    return button;
  }
}
