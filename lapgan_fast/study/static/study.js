const element = (id) => document.getElementById(id);
const say = (text) => { element("message").textContent = text; };
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const frame = () => new Promise(requestAnimationFrame);
const stage = element("stage").getContext("2d");
const SIDE = 256;

// The server keeps the first answer to a trial, so trying again after a failure is safe.
async function request(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  for (let failed = false; ; failed = true) {
    const response = await fetch(path, options).catch(() => null);
    if (response && response.status < 500) {
      if (failed) say("");
      if (!response.ok) throw new Error("This link does not belong to the study. Open the study's address again.");
      return response;
    }
    say("Waiting for the server…");
    await pause(1000);
  }
}

function fill(colour) {
  stage.fillStyle = colour;
  stage.fillRect(0, 0, SIDE, SIDE);
}

// Returns the time between the frame that brought the image and the frame that brought the mask.
async function show(image, plannedMs) {
  fill("white");
  stage.fillStyle = "black";
  stage.fillRect(SIDE / 2 - 8, SIDE / 2 - 1, 16, 2);
  stage.fillRect(SIDE / 2 - 1, SIDE / 2 - 8, 2, 16);
  const gaps = [];
  for (let last = await frame(), end = last + 500; last < end;) {
    const now = await frame();
    gaps.push(now - last);
    last = now;
  }
  const frameMs = gaps.sort((a, b) => a - b)[gaps.length >> 1];
  const scale = Math.max(1, Math.floor(128 / Math.max(image.width, image.height)));
  const [width, height] = [scale * image.width, scale * image.height];
  const start = await frame();
  fill("white");
  stage.imageSmoothingEnabled = false;
  stage.drawImage(image, (SIDE - width) >> 1, (SIDE - height) >> 1, width, height);
  let now;
  do now = await frame(); while (now - start < plannedMs - frameMs / 2);
  fill("#808080");
  return now - start;
}

function choice() {
  const listening = new AbortController();
  const buttons = [element("real"), element("generated")];
  return new Promise((resolve) => {
    for (const button of buttons) {
      button.disabled = false;
      button.addEventListener("click", () => resolve(button.id === "real"), listening);
    }
    addEventListener("keydown", (event) => {
      const key = event.key.toLowerCase();
      const plain = !event.repeat && !event.ctrlKey && !event.metaKey; // Ctrl-R reloads; it is no answer.
      if (plain && (key === "r" || key === "g")) resolve(key === "r");
    }, listening);
  }).finally(() => {
    listening.abort();
    for (const button of buttons) button.disabled = true;
  });
}

async function enrol() {
  const form = element("welcome");
  form.hidden = false;
  await new Promise((resolve) => form.addEventListener("submit", (event) => resolve(event.preventDefault())));
  form.hidden = true;
  return (await (await request("/participants", { name: element("name").value })).json()).token;
}

async function run() {
  if (!location.hash) location.hash = await enrol();
  const base = `/participants/${encodeURIComponent(location.hash.slice(1))}`;
  let state = await (await request(base)).json();
  while (state.trial) {
    const { number, practice, planned_ms } = state.trial;
    const practised = state.practice_trials;
    element("trial").hidden = false;
    element("count").textContent = practice
      ? `Practice ${number + 1} of ${practised}`
      : `Image ${number + 1 - practised} of ${state.total - practised}`;
    const image = await createImageBitmap(await (await request(`${base}/${number}.png`)).blob());
    const shown_ms = await show(image, planned_ms);
    const masked = performance.now();
    const real = await choice();
    state = await (await request(`${base}/${number}`, { real, shown_ms, response_ms: performance.now() - masked })).json();
    if (practice) {
      const last = number + 1 === practised ? " That was the last practice image." : "";
      say(`That image was ${state.was_real ? "real" : "generated"}.${last}`);
      await pause(last ? 2500 : 1200);
      say("");
    }
  }
  element("trial").hidden = true;
  say("Thank you. All your answers are saved.");
}

run().catch((error) => say(error.message));
