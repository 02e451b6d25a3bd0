const element = (id) => document.getElementById(id);
const say = (text) => { element("message").textContent = text; };
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const stage = element("stage").getContext("2d");

const SIDE = 256;
const CROSS_MS = 500;
const SLOW_MS = 1000; // After this long without a reply, the page says that it is waiting.
const GIVE_UP_MS = 5000;
const TOKEN_KEY = "lapgan-fast-participant";

// Whether the participant may have looked away, so that the next image must wait until they say that they are ready.
let distracted = false;
document.addEventListener("visibilitychange", () => { distracted = true; });

function showOnly(screen) {
  for (const id of ["welcome", "ready", "trial", "finished"]) element(id).hidden = id !== screen;
}

// The body of the reply, or null if the server knows no such thing. It tries until the server answers, which is safe
// because the server counts each answer and each showing once.
async function request(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let waited = false;
  const warn = () => { waited = distracted = true; say("Waiting for the server…"); };
  const timer = setTimeout(warn, SLOW_MS);
  try {
    for (;;) {
      try {
        const response = await fetch(path, { ...options, signal: AbortSignal.timeout(GIVE_UP_MS) });
        if (response.status < 500) return response.ok ? await response.blob() : null;
      } catch {} // The server is gone or hangs.
      warn();
      await pause(SLOW_MS);
    }
  } finally {
    clearTimeout(timer);
    if (waited) say("");
  }
}

async function required(path, body) {
  const reply = await request(path, body);
  if (!reply) throw new Error("The server does not know this participant. Reload the page.");
  return reply;
}

const parsed = async (reply) => reply && JSON.parse(await reply.text());

// Resolves to the id of the first of these buttons that is clicked, or whose key is pressed.
function choice(keysByButton) {
  const listening = new AbortController();
  const ids = Object.keys(keysByButton);
  return new Promise((resolve) => {
    for (const id of ids) {
      element(id).disabled = false;
      element(id).addEventListener("click", () => resolve(id), listening);
    }
    addEventListener("keydown", (event) => {
      const id = ids.find((id) => keysByButton[id] === event.key.toLowerCase());
      if (id && !event.repeat && !event.ctrlKey && !event.metaKey) resolve(id); // Ctrl-R reloads; it is no answer.
    }, listening);
  }).finally(() => {
    listening.abort();
    for (const id of ids) element(id).disabled = true;
  });
}

// The time of the next frame, or null if the tab is hidden, which stops all frames.
function frame() {
  if (document.hidden) return null;
  const listening = new AbortController();
  return new Promise((resolve) => {
    requestAnimationFrame(resolve);
    document.addEventListener("visibilitychange", () => resolve(null), listening);
  }).finally(() => listening.abort());
}

function fill(colour) {
  stage.fillStyle = colour;
  stage.fillRect(0, 0, SIDE, SIDE);
}

// Returns the usual time between frames.
async function showCross() {
  fill("white");
  stage.fillStyle = "black";
  stage.fillRect(SIDE / 2 - 8, SIDE / 2 - 1, 16, 2);
  stage.fillRect(SIDE / 2 - 1, SIDE / 2 - 8, 2, 16);
  const times = [];
  do times.push(await frame()); while (times.at(-1) !== null && times.at(-1) - times[0] < CROSS_MS);
  const gaps = times.slice(1).map((time, index) => time - times[index]);
  return gaps.sort((a, b) => a - b)[gaps.length >> 1];
}

// Returns the time between the frame that brought the image and the frame that brought the mask.
async function showImage(image, plannedMs, frameMs) {
  const scale = Math.max(1, Math.floor(128 / Math.max(image.width, image.height)));
  const [width, height] = [scale * image.width, scale * image.height];
  let now = await frame();
  const start = now ?? performance.now();
  fill("white");
  stage.imageSmoothingEnabled = false;
  stage.drawImage(image, (SIDE - width) >> 1, (SIDE - height) >> 1, width, height);
  while (now !== null && now - start < plannedMs - frameMs / 2) now = await frame();
  fill("#808080");
  return { shown_ms: Math.max((now ?? performance.now()) - start, 1), hidden: now === null };
}

// The address names this tab's participant, and the browser remembers the last one for when the plain address is opened.
function remember(token) {
  history.replaceState(null, "", token ? `#${token}` : location.pathname);
  if (token) localStorage.setItem(TOKEN_KEY, token);
  else localStorage.removeItem(TOKEN_KEY);
}

async function enrol() {
  const { trials, practice_trials, minutes } = await parsed(await required("/about"));
  element("length").textContent = `This takes about ${minutes} minute${minutes > 1 ? "s" : ""}: `
    + `${practice_trials} practice images, after each of which you are told the answer, and then ${trials} more.`;
  element("name").value = "";
  showOnly("welcome");
  await new Promise((resolve) => {
    element("welcome").addEventListener("submit", (event) => resolve(event.preventDefault()), { once: true });
  });
  showOnly(null);
  distracted = false;
  return (await parsed(await required("/participants", { name: element("name").value }))).token;
}

function placeOf({ trial, total, practice_trials }) {
  return trial.practice
    ? `Practice ${trial.number + 1} of ${practice_trials}`
    : `Image ${trial.number + 1 - practice_trials} of ${total - practice_trials}`;
}

// Returns whether this is still the same participant.
async function askIfReady(state) {
  element("place").textContent = `Ready, ${state.name}? Next: ${placeOf(state).toLowerCase()}.`;
  showOnly("ready");
  const chosen = await choice({ continue: " ", other: null });
  distracted = false;
  return chosen === "continue";
}

// Returns the state after the trial, or null if someone else has sat down.
async function takeTrial(base, state) {
  const { number, practice, planned_ms } = state.trial;
  const image = await createImageBitmap(await required(`${base}/${number}.png`));
  const showing = crypto.randomUUID();
  let frameMs;
  do {
    if ((distracted || document.hidden) && !(await askIfReady(state))) return null;
    element("count").textContent = placeOf(state);
    showOnly("trial");
    frameMs = await showCross();
    // The server must know first, or a reload would give a second look that nobody knew of.
    if (!distracted) await required(`${base}/${number}/showings`, { showing });
  } while (distracted || document.hidden);
  const shown = await showImage(image, planned_ms, frameMs);
  const masked = performance.now();
  const real = (await choice({ real: "r", generated: "g" })) === "real";
  distracted = false;
  const next = await parsed(await required(`${base}/${number}`, { real, ...shown, response_ms: performance.now() - masked }));
  if (practice) {
    const last = number + 1 === state.practice_trials ? " That was the last practice image." : "";
    say(`That image was ${next.was_real ? "real" : "generated"}.${last}`);
    await pause(last ? 2500 : 1200);
    say("");
  }
  return next;
}

async function takePart(token) {
  distracted = Boolean(token);
  const address = (token) => `/participants/${encodeURIComponent(token)}`;
  let state = token && (await parsed(await request(address(token))));
  if (!state) { // Nobody is remembered, or only someone from another study at this address.
    token = await enrol();
    remember(token);
    state = await parsed(await required(address(token)));
  }
  remember(token);
  while (state?.trial) state = await takeTrial(address(token), state);
  if (state) {
    showOnly("finished");
    await choice({ next: null });
  }
  remember(null);
}

async function run() {
  await takePart(location.hash.slice(1) || localStorage.getItem(TOKEN_KEY));
  for (;;) await takePart(null);
}

run().catch((error) => say(error.message));
