"""What an estimator is."""

from collections.abc import Mapping

from lightning_mi.estimators.layer import Layer


class Estimator:
    """Anything with a `name` and an `estimate` method is an estimator; subclassing this is optional.

    An estimator keeps no state. What it learns from a layer, such as a radius, it returns from `calibrate`,
    and the caller passes that to every later `estimate` of the layer, also after a checkpoint.

    Attributes:
        name: Its key in results and its part of a logger's tag.
        handles_noise: Whether its values hold on a layer that is random in eval mode. If not, they are
            marked as saturated there, since the layer's noise would count as information.
        version: Raised when the same arguments come to give other values, so that no curve joins the two.
    """

    name: str
    handles_noise = False
    version = 1

    def calibrate(self, layer: Layer) -> Mapping[str, float] | None:
        """Keyword arguments for `estimate`, or None to be asked again at the next measurement."""
        return None

    def estimate(self, layer: Layer) -> Mapping[str, float]:
        """Quantities by name, in bits unless declared otherwise. A true "saturated" marks them all as saturated."""
        raise NotImplementedError(f"{type(self).__name__} needs an estimate(layer) method.")
