"""Writes the nnabla.* files here. Run it in this folder, under nnabla 1.39."""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import numpy as np

x = nn.Variable.from_numpy_array(np.sin(np.arange(12, dtype=np.float32)).reshape(4, 3))
nn.parameter.get_parameter_or_create("z/frozen", (2,), np.array([1.5, -2], np.float32), False)
loss = F.mean(PF.affine(F.tanh(PF.affine(x, 4, name="b")), 2, name="a") ** 2)
solver = S.Adam(0.01)
solver.set_parameters(nn.get_parameters())
losses = []
for step in range(6):
    if step == 3:
        for extension in (".h5", ".protobuf"):
            nn.save_parameters(f"nnabla.parameters{extension}")
            solver.save_states(f"nnabla.solver{extension}")
    solver.zero_grad()
    loss.forward()
    loss.backward()
    solver.update()
    losses.append(float(loss.d))
np.savetxt("nnabla.losses.txt", losses[3:])
