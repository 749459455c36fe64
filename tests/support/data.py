import itertools

from torch.utils.data import DataLoader, IterableDataset

from tests.support.models import TRAIN, VAL, X, Y


class Stream(IterableDataset):
    def __init__(self, rows, endless=False):
        self.rows, self.endless = rows, endless

    def __iter__(self):
        samples = zip(X[self.rows], Y[self.rows], strict=True)
        return itertools.cycle(samples) if self.endless else samples


def streams(model):
    return DataLoader(Stream(TRAIN), 16), DataLoader(Stream(VAL), 16)
