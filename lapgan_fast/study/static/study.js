// The participant's page. A trial is a fixation cross, then an image for a planned time, then a grey mask and the
// answer. All progress is kept by the server (../server.py), so the page can be closed or reloaded at any moment.

const STAGE_SIDE = 256; // This is the size of the canvas in index.html.
const ENLARGED_SIDE = 128; // A smaller image is enlarged by the largest whole factor that keeps it within this.
const MASK_COLOUR = "#808080";
const CROSS_LENGTH = 16;
const CROSS_THICKNESS = 2;
const CROSS_MS = 500;
const FEEDBACK_MS = 1200; // The answer to a practice trial shows for this long.
const LAST_FEEDBACK_MS = 2500; // The last one has a second sentence to read.
const SLOW_REPLY_MS = 1000; // After this long without a reply, the page says that it is waiting.
const REQUEST_TIMEOUT_MS = 5000;
const RETRY_PAUSE_MS = 1000;
const TOKEN_KEY = "lapgan-fast-participant";
const SCREENS = ["welcome", "ready", "trial", "finished"];

const element = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const stage = element("stage").getContext("2d");

// Whether the participant may have looked away. The next image then waits until they say that they are ready.
let distracted = false;
document.addEventListener("visibilitychange", () => { distracted = true; });

function showMessage(text) {
  element("message").textContent = text;
}

// Shows one of SCREENS, or with null none.
function showScreen(screen) {
  for (const id of SCREENS) element(id).hidden = id !== screen;
}

// Talking to the server

// Sends a GET, or with a body a POST. Returns the reply as a blob, or null if the server refuses the request. It
// retries until the server answers, which is safe because the server counts each answer and each showing once.
async function tryRequest(path, body) {
  const headers = { "Content-Type": "application/json" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  let warned = false;
  const warn = () => {
    warned = true;
    distracted = true;
    showMessage("Waiting for the server…");
  };
  const timer = setTimeout(warn, SLOW_REPLY_MS);
  try {
    while (true) {
      try {
        const response = await fetch(path, { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
        if (response.ok) return await response.blob();
        if (response.status < 500) return null;
      } catch {
        // The server is gone or hangs. Like an error on its side, that may pass.
      }
      warn();
      await pause(RETRY_PAUSE_MS);
    }
  } finally {
    clearTimeout(timer);
    if (warned) showMessage("");
  }
}

// Like tryRequest, but a refusal is an error.
async function request(path, body) {
  const reply = await tryRequest(path, body);
  if (!reply) throw new Error("The server does not know this participant. Reload the page.");
  return reply;
}

async function parseJson(blob) {
  return JSON.parse(await blob.text());
}

async function requestJson(path, body) {
  return parseJson(await request(path, body));
}

function participantPath(token) {
  return `/participants/${encodeURIComponent(token)}`;
}

// Drawing and timing

// Resolves to the time of the next frame, or to null if the tab is hidden, which stops all frames.
function nextFrame() {
  if (document.hidden) return null;
  const listeners = new AbortController();
  return new Promise((resolve) => {
    requestAnimationFrame(resolve);
    document.addEventListener("visibilitychange", () => resolve(null), { signal: listeners.signal });
  }).finally(() => listeners.abort());
}

function fillCentred(colour, width, height) {
  stage.fillStyle = colour;
  stage.fillRect((STAGE_SIDE - width) / 2, (STAGE_SIDE - height) / 2, width, height);
}

function fillStage(colour) {
  fillCentred(colour, STAGE_SIDE, STAGE_SIDE);
}

// Shows the fixation cross, and returns the median time between the frames that passed meanwhile.
async function showCross() {
  fillStage("white");
  fillCentred("black", CROSS_LENGTH, CROSS_THICKNESS);
  fillCentred("black", CROSS_THICKNESS, CROSS_LENGTH);
  const start = await nextFrame();
  const gaps = [];
  let previous = start;
  while (previous !== null && previous - start < CROSS_MS) {
    const now = await nextFrame();
    if (now !== null) gaps.push(now - previous);
    previous = now;
  }
  gaps.sort((a, b) => a - b);
  return gaps[Math.floor(gaps.length / 2)];
}

// Shows the image and then the mask. Returns the time between the frames that brought them, and whether the tab was
// hidden meanwhile.
async function showImage(image, plannedMs, frameMs) {
  const scale = Math.max(1, Math.floor(ENLARGED_SIDE / Math.max(image.width, image.height)));
  const width = scale * image.width;
  const height = scale * image.height;
  const left = Math.floor((STAGE_SIDE - width) / 2);
  const top = Math.floor((STAGE_SIDE - height) / 2);

  let now = await nextFrame();
  const start = now ?? performance.now();
  fillStage("white");
  stage.imageSmoothingEnabled = false;
  stage.drawImage(image, left, top, width, height);
  // Stopping half a frame early picks the frame that is nearest to the planned time.
  while (now !== null && now - start < plannedMs - frameMs / 2) now = await nextFrame();
  fillStage(MASK_COLOUR);
  const end = now ?? performance.now();
  return { shown_ms: Math.max(end - start, 1), hidden: now === null }; // The server takes only positive times.
}

// The participant's way through the study

// Enables some buttons, given as a map from their ids to their keys or null. Resolves to the id of the first that is
// clicked, or whose key is pressed.
function waitForChoice(keysByButton) {
  const listeners = new AbortController();
  const untilChosen = { signal: listeners.signal };
  const ids = Object.keys(keysByButton);
  return new Promise((resolve) => {
    for (const id of ids) {
      element(id).disabled = false;
      element(id).addEventListener("click", () => resolve(id), untilChosen);
    }
    const onKey = (event) => {
      if (event.repeat || event.ctrlKey || event.metaKey) return; // Ctrl-R reloads the page, and is not an answer.
      const pressed = ids.find((id) => keysByButton[id] === event.key.toLowerCase());
      if (pressed) resolve(pressed);
    };
    addEventListener("keydown", onKey, untilChosen);
  }).finally(() => {
    listeners.abort();
    for (const id of ids) element(id).disabled = true;
  });
}

// The address names this tab's participant, so that several tabs can have different ones. The browser also stores the
// latest, for when the plain address is opened. A token of null forgets both.
function rememberParticipant(token) {
  if (token) {
    history.replaceState(null, "", `#${token}`);
    localStorage.setItem(TOKEN_KEY, token);
  } else {
    history.replaceState(null, "", location.pathname);
    localStorage.removeItem(TOKEN_KEY);
  }
}

// Shows the instructions and asks for a name. Returns the new participant's token.
async function enrol() {
  const { trials, practice_trials, minutes } = await requestJson("/about");
  element("length").textContent = `This takes about ${minutes} minute${minutes > 1 ? "s" : ""}: `
    + `${practice_trials} practice images, after each of which you are told the answer, and then ${trials} more.`;
  element("name").value = "";
  showScreen("welcome");
  await new Promise((resolve) => {
    const onSubmit = (event) => {
      event.preventDefault();
      resolve();
    };
    element("welcome").addEventListener("submit", onSubmit, { once: true });
  });
  showScreen(null);
  distracted = false;
  const { token } = await requestJson("/participants", { name: element("name").value });
  return token;
}

function describeTrial({ trial, total, practice_trials }) {
  return trial.practice
    ? `Practice ${trial.number + 1} of ${practice_trials}`
    : `Image ${trial.number + 1 - practice_trials} of ${total - practice_trials}`;
}

// Waits until the participant is ready. Returns false if someone else has taken their place.
async function askIfReady(progress) {
  element("place").textContent = `Ready, ${progress.name}? Next: ${describeTrial(progress).toLowerCase()}.`;
  showScreen("ready");
  const chosen = await waitForChoice({ continue: " ", other: null });
  distracted = false;
  return chosen === "continue";
}

async function showFeedback(wasReal, isLast) {
  const verdict = `That image was ${wasReal ? "real" : "generated"}.`;
  showMessage(isLast ? `${verdict} That was the last practice image.` : verdict);
  await pause(isLast ? LAST_FEEDBACK_MS : FEEDBACK_MS);
  showMessage("");
}

// Runs the next trial. Returns the progress after it, or null if someone else has taken the participant's place.
async function runTrial(token, progress) {
  const { number, practice, planned_ms } = progress.trial;
  const trialPath = `${participantPath(token)}/${number}`;
  const image = await createImageBitmap(await request(`${trialPath}.png`));
  const showing = crypto.randomUUID();

  // The cross is repeated until it has passed without a distraction.
  let frameMs;
  do {
    if (distracted || document.hidden) {
      const isSamePerson = await askIfReady(progress);
      if (!isSamePerson) return null;
    }
    element("count").textContent = describeTrial(progress);
    showScreen("trial");
    frameMs = await showCross();
    // The server is told before the image shows. Otherwise a reload would give a second look that nobody knew of.
    if (!distracted) await request(`${trialPath}/showings`, { showing });
  } while (distracted || document.hidden);

  const { shown_ms, hidden } = await showImage(image, planned_ms, frameMs);
  const maskedAt = performance.now();
  const chosen = await waitForChoice({ real: "r", generated: "g" });
  const response_ms = performance.now() - maskedAt;
  distracted = false;
  const reply = await requestJson(trialPath, { real: chosen === "real", shown_ms, hidden, response_ms });
  if (practice) await showFeedback(reply.was_real, number + 1 === progress.practice_trials);
  return reply;
}

// Takes one participant to the end: the one with this token, or else a new one.
async function runParticipant(token) {
  distracted = Boolean(token); // Someone who returns is first asked whether they are ready.
  let reply = token ? await tryRequest(participantPath(token)) : null;
  if (!reply) { // Nobody is remembered, or only someone from another study at this address.
    token = await enrol();
    rememberParticipant(token);
    reply = await request(participantPath(token));
  } else {
    rememberParticipant(token);
  }
  let progress = await parseJson(reply);
  while (progress?.trial) progress = await runTrial(token, progress);
  if (progress) {
    showScreen("finished");
    await waitForChoice({ next: null });
  }
  rememberParticipant(null);
}

async function main() {
  await runParticipant(location.hash.slice(1) || localStorage.getItem(TOKEN_KEY));
  while (true) await runParticipant(null);
}

main().catch((error) => showMessage(error.message));
