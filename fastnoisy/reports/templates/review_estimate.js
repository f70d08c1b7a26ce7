// The noise rate from the answers on the random sample. It does not depend on the audit's model.

const Z_95 = 1.96;
const FEWEST_ANSWERS = 10; // with fewer, the interval says next to nothing

/** Return "right", "wrong", "dropped", or null for a sample without an answer. */
function answerOn({ decision, settled, given, label }) {
  const outcome = decision?.action ?? settled;
  if (!outcome) return null;
  if (outcome === "drop" || outcome === "dropped") return "dropped";
  return outcome !== "junk" && (decision?.label ?? label) === given ? "right" : "wrong";
}

function wilsonInterval(hits, trials) {
  const share = hits / trials;
  const spread = Z_95 ** 2 / trials;
  const centre = (share + spread / 2) / (1 + spread);
  const half = Math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread);
  return [Math.max(0, centre - half), Math.min(1, centre + half)];
}

/** Only the answers before the first open photo count. Later ones may have been picked for being suspects, or easy. */
function describeEstimate(sample) {
  const answers = sample.map(answerOn);
  const unbroken = answers.includes(null) ? answers.slice(0, answers.indexOf(null)) : answers;
  const trials = unbroken.filter((answer) => answer !== "dropped").length;
  if (trials < FEWEST_ANSWERS) return `The estimate appears after the first ${FEWEST_ANSWERS}.`;
  const wrong = unbroken.filter((answer) => answer === "wrong").length;
  const [low, high] = wilsonInterval(wrong, trials);
  return `${wrong} of the first ${trials} were wrong: ${percent(wrong / trials)}, with a 95% interval from ${percent(low)} to ${percent(high)}.`;
}
