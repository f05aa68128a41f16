"""A convolutional classifier with validation and checkpoints. Usage: classifier.py FOLDER."""

import argparse
import os

import nnabla as nn
import nnabla.functions as F
import nnabla.parametric_functions as PF
import nnabla.solvers as S
import nnabla.utils.save as save
import numpy as np
from nnabla.ext_utils import get_extension_context
from nnabla.logger import logger
from nnabla.monitor import Monitor, MonitorSeries, MonitorTimeElapsed
from nnabla.utils.data_iterator import data_iterator
from nnabla.utils.data_source import DataSource
from nnabla.utils.learning_rate_scheduler import CosineScheduler
from nnabla.utils.nnp_graph import NnpLoader

BATCH, STEPS = 8, 12


class Stripes(DataSource):
    def __init__(self, size, seed):
        super().__init__(shuffle=False)
        rng = np.random.RandomState(seed)
        self._labels = rng.randint(0, 3, (size, 1))
        self._images = rng.randint(0, 128, (size, 1, 6, 6)).astype(np.uint8)
        for image, (label,) in zip(self._images, self._labels, strict=True):
            image[0, 2 * label] += 127
        self._size, self._variables = size, ("x", "y")
        self.reset()

    def _get_data(self, position):
        return self._images[position], self._labels[position]


def network(image, test=False):
    image /= 255.0
    with nn.parameter_scope("features"):
        h = PF.convolution(image, 4, (3, 3), pad=(1, 1), with_bias=False)
        h = F.max_pooling(F.relu(PF.batch_normalization(h, batch_stat=not test), True), (2, 2))
    return PF.affine(h, 3, name="head")


def new_solver():
    solver = S.Momentum(0.1, 0.9)
    solver.set_parameters(nn.get_parameters())
    return solver


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--context", "-c", default="cpu")
    args = parser.parse_args()
    nn.set_default_context(get_extension_context(args.context, device_id=0, type_config="float"))
    logger.info("Running in %s", args.context)

    image, label = nn.Variable([BATCH, 1, 6, 6]), nn.Variable([BATCH, 1])
    pred = network(image)
    pred.persistent = True
    loss = F.mean(F.softmax_cross_entropy(pred, label))
    vimage, vlabel = nn.Variable([BATCH, 1, 6, 6]), nn.Variable([BATCH, 1])
    vpred = network(vimage, test=True)
    vloss = F.mean(F.softmax_cross_entropy(vpred, vlabel))
    verror = F.mean(F.top_n_error(vpred, vlabel))

    monitor = Monitor(args.folder)
    curve = MonitorSeries("Training loss", monitor, interval=4)
    timer = MonitorTimeElapsed("Training time", monitor, interval=4)
    data, vdata = data_iterator(Stripes(20, 0), BATCH), data_iterator(Stripes(8, 1), BATCH)
    solver, schedule = new_solver(), CosineScheduler(0.1, STEPS)
    params, states = (os.path.join(args.folder, name) for name in ("params.h5", "states.h5"))
    for i in range(STEPS):
        if i == STEPS // 2:
            nn.save_parameters(params)
            solver.save_states(states)
            for parameter in nn.get_parameters(grad_only=False).values():
                parameter.data.zero()
            nn.load_parameters(params)
            solver = new_solver()
            solver.load_states(states)
        image.d, label.d = data.next()
        solver.set_learning_rate(schedule.get_learning_rate(i))
        solver.zero_grad()
        loss.forward(clear_no_need_grad=True)
        loss.backward(clear_buffer=True)
        solver.weight_decay(1e-3)
        solver.update()
        curve.add(i, loss.d.copy())
        timer.add(i)
        print("loss", loss.d, pred.d.mean())
        if i % 4 == 3:
            vimage.d, vlabel.d = vdata.next()
            nn.forward_all([vloss, verror], clear_buffer=True)
            print("loss", vloss.d, verror.d)

    path = os.path.join(args.folder, "result.nnp")
    runtime = {"name": "net", "batch_size": BATCH, "outputs": {"y": vpred}, "names": {"x": vimage}}
    executor = {"name": "run", "network": "net", "data": ["x"], "output": ["y"]}
    save.save(path, {"networks": [runtime], "executors": [executor]})
    net = NnpLoader(path).get_network("net", batch_size=1)
    net.inputs["x"].d = vimage.d[:1]
    net.outputs["y"].forward(clear_buffer=True)
    print("loss", *net.outputs["y"].d[0])
    with open(os.path.join(args.folder, "Training-loss.series.txt")) as series:
        print("loss", *series.read().split())


if __name__ == "__main__":
    main()
