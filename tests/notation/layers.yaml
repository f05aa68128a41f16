# Layers of every kind that a spec can hold.
- name: snake
  doc: A periodic activation.
  inputs: [x, a]
  arguments: {eps: 1e-9}
  formula: x + sin(a * x) ** 2 / (a + eps)

- name: polar
  inputs: [x, y]
  dtypes: [float32, bfloat16]
  formula: |
    radius = sqrt(x * x + y * y)
    radius, atan2(y, x) / pi

- name: smooth_log
  inputs: [x]
  formula: log(1 + exp(x))
  gradient: dy * sigmoid(x)

- name: adder
  doc: A convolution with L1 distances in place of products.
  inputs: [w, x]
  nest: y[n, o, r] += -abs(x[n, i, r + p] - w[o, i, p])

- name: soft_pool
  arguments: {stride: 2, scale: 0.5}
  nest: y[n, r] = smooth_log(scale * x[n, stride * r + p - 1])
  reduce: max
  padding: 0
  bounds: {p: 3, r: "x.shape[1] // stride"}

- name: spread
  nest: |
    y[2 * r + p] += x[r] * w[p]
    y[r + 1] += leaky_relu(x[r], 0.2)
    total += y[k] * y[k]
    z[k] = y[k] / sqrt(total)
  outputs: [z, total]
