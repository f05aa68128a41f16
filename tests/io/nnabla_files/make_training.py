"""Writes training.nnp, which has a whole training set-up. Run it under nnabla 1.39."""

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
from nnabla.utils.save import save

x, noise, t = nn.Variable((2, 3)), nn.Variable((2, 3)), nn.Variable((2, 1))
y = PF.affine(x + noise, 1)
loss = F.squared_error(y, t)
solver = S.Adam(0.25)
solver.set_parameters(nn.get_parameters())
solver.update()

names = {"x": x, "noise": noise, "t": t, "y": y}
feed = {"network": "main", "dataset": "samples", "data_variables": {"x": "x", "t": "y"}}
dataset = {"name": "samples", "uri": "samples.csv", "cache_dir": "cache", "batch_size": 2}
optimizer = {"name": "adam", "solver": solver, "weight_decay": 0.5, "update_interval": 2}
executor = {"name": "runtime", "network": "main", "data": ["x"], "output": ["y"]}
executor |= {"generator_variables": ["noise"], "remp": {"y": "score"}, "num_evaluations": 3}
executor |= {"repeat_evaluation_type": "std", "no_image_normalization": True}
contents = {
    "global_config": {"default_context": nn.get_current_context()},
    "training_config": {"max_epoch": 3, "iter_per_epoch": 5, "save_best": True},
    "networks": [{"name": "main", "batch_size": 2, "outputs": {"loss": loss}, "names": names}],
    "datasets": [dataset | {"variables": ["x", "y"], "shuffle": True, "no_image_normalization": 1}],
    "optimizers": [optimizer | feed | {"lr_decay": 0.5, "lr_decay_interval": 10}],
    "monitors": [{"name": "error"} | feed],
    "executors": [executor],
}
save("training.nnp", contents, include_solver_state=True)
