"""Our depthwise kernels come before cuDNN's, which are slower."""

from nnlayers.cuda import depthwise


class _Forward(depthwise.DepthwiseForward, extension="cudnn", priority=depthwise.PRIORITY):
    pass


class _InputGrad(depthwise.DepthwiseInputGrad, extension="cudnn", priority=depthwise.PRIORITY):
    pass


class _WeightGrad(depthwise.DepthwiseWeightGrad, extension="cudnn", priority=depthwise.PRIORITY):
    pass
