// Reads what `packing.py` wrote.

function column(bytes, [offset, length, planes, isDelta]) {
  const values = new Float64Array(length);
  for (let plane = 0; plane < planes; plane++) {
    const [first, weight] = [offset + plane * length, 256 ** plane];
    for (let row = 0; row < length; row++) values[row] += bytes[first + row] * weight;
  }
  let previous = 0;
  for (let row = 0; row < length; row++) {
    const isNegative = planes && bytes[offset + row] & 1;
    values[row] = previous + (isNegative ? -(values[row] + 1) / 2 : values[row] / 2);
    if (isDelta) previous = values[row];
  }
  return values;
}

export async function unpack(text) {
  const binary = atob(text);
  const packed = new Uint8Array(binary.length);
  for (let index = 0; index < packed.length; index++) packed[index] = binary.charCodeAt(index);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const end = 4 + new DataView(bytes.buffer).getUint32(0, true);
  const planes = bytes.subarray(end);
  return JSON.parse(new TextDecoder().decode(bytes.subarray(4, end)), (_, value) =>
    value?.$column ? column(planes, value.$column) : value,
  );
}
