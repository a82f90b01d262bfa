(async () => {
  const data = JSON.parse(document.getElementById("volumes").textContent);
  const viewer = document.getElementById("viewer");
  const [menu, thresholdSlider, readout] = ["select", "#threshold", "output"].map((name) => viewer.querySelector(name));
  const sliders = [...viewer.querySelectorAll(".plane input")];
  const canvases = [...viewer.querySelectorAll("canvas")];
  // The horizontal and the vertical axis of the plane that is normal to each axis.
  const planes = [[1, 2], [0, 2], [0, 1]];
  const negativeColour = [86, 180, 233];
  const positiveColour = [230, 159, 0];

  // Returns a function that reads the byte at a template voxel. `log2Stride` is 1 for a 2 mm volume.
  async function loadVolume(uri, log2Stride) {
    const image = Object.assign(new Image(), { src: uri });
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), { width: image.width, height: image.height });
    const context = canvas.getContext("2d");
    context.drawImage(image, 0, 0);
    const bytes = context.getImageData(0, 0, image.width, image.height).data;
    const rowCount = data.size[1] >> log2Stride;
    return ([x, y, z]) => bytes[4 * (((z >> log2Stride) * rowCount + (y >> log2Stride)) * image.width + (x >> log2Stride))];
  }

  const [readHead, readAtlas, ...mapReaders] = await Promise.all([
    loadVolume(data.head, 0), loadVolume(data.atlas, 1), ...data.layers.map((layer) => loadVolume(layer.uri, 1)),
  ]);
  const getValue = (voxel) => (mapReaders[menu.selectedIndex](voxel) - 128) * data.layers[menu.selectedIndex].unit;
  let peak = 0;

  function drawPlanes() {
    const cursor = sliders.map((slider) => slider.valueAsNumber);
    const threshold = thresholdSlider.valueAsNumber - 1e-6;
    planes.forEach(([horizontal, vertical], axis) => {
      const [width, height] = [data.size[horizontal], data.size[vertical]];
      const voxel = [...cursor];
      const imageData = new ImageData(width, height);
      for (let pixel = 0; pixel < width * height; pixel++) {
        voxel[horizontal] = pixel % width;
        voxel[vertical] = height - 1 - Math.floor(pixel / width);
        const grey = readHead(voxel);
        const value = getValue(voxel);
        const magnitude = Math.abs(value);
        const opacity = magnitude && magnitude >= threshold ? 0.3 + (0.65 * magnitude) / peak : 0;
        const isOnCrosshair = (voxel[horizontal] === cursor[horizontal]) !== (voxel[vertical] === cursor[vertical]) && (voxel[horizontal] + voxel[vertical]) % 4 < 2;
        const colour = (value < 0 ? negativeColour : positiveColour).map((channel) => (isOnCrosshair ? 255 : grey + opacity * (channel - grey)));
        imageData.data.set([...colour, 255], 4 * pixel);
      }
      canvases[axis].getContext("2d").putImageData(imageData, 0, 0);
    });
    const millimetres = cursor.map((index, axis) => index + data.origin[axis]).join(", ");
    const region = data.regions[readAtlas(cursor)] ?? "No atlas region";
    readout.textContent = `${region} (${millimetres} mm): ${getValue(cursor).toFixed(1)}. Shown from ${thresholdSlider.value}.`;
  }

  function selectLayer() {
    peak = 0;
    for (let x = 0; x < data.size[0]; x += 2)
      for (let y = 0; y < data.size[1]; y += 2)
        for (let z = 0; z < data.size[2]; z += 2) {
          const magnitude = Math.abs(getValue([x, y, z]));
          if (magnitude > peak) {
            peak = magnitude;
            [x, y, z].forEach((index, axis) => (sliders[axis].value = index));
          }
        }
    thresholdSlider.max = Math.max(Math.ceil(peak), data.layers[menu.selectedIndex].threshold);
    thresholdSlider.value = data.layers[menu.selectedIndex].threshold;
    drawPlanes();
  }

  canvases.forEach((canvas, axis) => {
    canvas.onpointerdown = canvas.onpointermove = (event) => {
      if (!event.buttons) return;
      const [horizontal, vertical] = planes[axis];
      sliders[horizontal].value = Math.floor((event.offsetX / canvas.clientWidth) * canvas.width);
      sliders[vertical].value = Math.floor((1 - event.offsetY / canvas.clientHeight) * canvas.height);
      drawPlanes();
    };
  });
  for (const slider of [...sliders, thresholdSlider]) slider.oninput = drawPlanes;
  menu.onchange = selectLayer;
  selectLayer();
})();
