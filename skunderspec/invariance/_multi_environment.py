"""The methods that CLOvE is compared with, on the same networks and batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike
from torch import Tensor, nn

from skunderspec._nn.batching import Batch
from skunderspec._nn.settings import resolve
from skunderspec._parameters import fit_method, one_of
from skunderspec.invariance._base import ENVIRONMENT_NETWORK_RULES, EnvironmentNetwork, LogitsMixin
from skunderspec.invariance._learner import Learner
from skunderspec.invariance._shortfall import warn_if_unfinished
from skunderspec.losses import CORALLoss, GroupDROLoss, IRMv1Loss, VRExLoss
from skunderspec.losses._penalties import log_losses

_DEFAULT_WEIGHTS = {"irm": 100.0, "vrex": 10.0, "group_dro": 0.01, "coral": 1.0}


class MultiEnvironmentClassifier(LogitsMixin, EnvironmentNetwork):
    """A classifier trained with IRMv1, V-REx, GroupDRO or CORAL.

    With ``L_e`` the log loss in environment e, it minimises one of::

        irm:        log_loss + penalty_weight * mean_e (d/ds L_e(s * logits) at s = 1)^2
        vrex:       log_loss + penalty_weight * var_e L_e
        group_dro:  max_e L_e
        coral:      log_loss + penalty_weight * (gaps between the features' moments)^2

    These are the usual methods to compare :class:`CLOvEClassifier` with. They share its networks,
    batches and solvers, so a search over ``penalty`` compares the penalties alone. Read more in
    the :doc:`guide </invariance>`.

    Parameters
    ----------
    penalty : {"irm", "vrex", "group_dro", "coral"}, default="irm"
        - "irm": the squared slope of each environment's risk in the scale of the logits.
        - "vrex": the variance of the environments' risks.
        - "group_dro": the risks, weighted equally at first and then towards the highest. Its
          environments may be small and hold one class each. Always uses Adam.
        - "coral": squared differences between environments in the mean and covariance of the
          last linear layer's input, or of the logits if that input is fixed.
    hidden_layer_sizes : sequence of int, default=()
        Widths of the leaky-ReLU layers. ``()`` is a linear model, and ``(64, 64)`` a head of three
        fully connected layers. X needs no scaling, and may be sparse or memory-mapped.
    module : torch.nn.Module, callable or None, default=None
        A network to train instead, or a function that builds one. Training continues from a copy
        of its weights, and leaves alone submodules that require no gradients, batch statistics
        included. It receives the rows of X as they are, and returns one logit per class, or one in
        all for two classes. A module that ends in a sigmoid or a softmax is refused.
    penalty_weight : float or "auto", default="auto"
        0 is ordinary training, with every penalty. For "group_dro" it is the step size of the
        environments' weights. "auto" is 100 for "irm", 10 for "vrex", 0.01 for "group_dro" and 1
        for "coral".
    warm_up : int, default=0
        Steps without the penalty, before it is switched on. A network that must first learn its
        features, from pixels for example, needs them.
    alpha : float or "auto", default="auto"
        L2 penalty. The mean loss gains ``alpha / (2 * n_samples) * sum(W ** 2)`` over the weight
        matrices W, without biases; ``n_samples`` is the sum of ``sample_weight``, or the number
        of rows if that is larger. "auto" is a tenth of the total variance of the internally
        scaled inputs, whatever the weights' scale, and 0 for a ``module``.
    solver : {"auto", "lbfgs", "adam"}, default="auto"
        "auto" is L-BFGS in float64 for a built-in network whose rows fit in one batch, unless there
        is an ``optimizer`` or a callback. Otherwise it is "adam", which stands for ``optimizer``
        too. L-BFGS does not suit a module with dropout.
    batch_size : int or "auto", default="auto"
        Rows in a step of Adam, drawn equally from the environments. "auto" is all rows if they
        fit a built-in network, and otherwise 4,096 from each environment as far as memory allows.
        For a large ``module`` it falls to 32, or with a penalty to 32 from each environment.
    learning_rate_init : float or "auto", default="auto"
        Adam's step size, which falls to 0 over the second half of each stage. "auto" is 0.01,
        and falls to 0.001 as the inputs of a ``module``'s widest layer go from 30 to 300. It
        is at most 2,000 over the number of trainable weights, and at least 2e-5.
    max_iter : int or "auto", default="auto"
        Optimiser steps in each stage. "auto" is 100 for L-BFGS and 500 for Adam. A large
        ``module`` gets one pass over the rows, in 100 to 2,000 steps.
    tol : float, default=1e-4
        L-BFGS stops when ten steps lower the loss by less than this fraction. With
        ``early_stopping``, also the smallest gain that counts.
    early_stopping : bool, default=False
        Hold out rows of every environment, and end each stage at its best loss on them.
    validation_fraction : float, default=0.1
        The share of rows that ``early_stopping`` holds out.
    n_iter_no_change : int, default=5
        Checks without a gain before stopping early. There is one check per record of ``history_``.
    device : str or torch.device, default="cpu"
        "cpu", "cuda", "cuda:<index>", or "auto" for a GPU if there is one.
    random_state : int, RandomState or None, default=None
        Seed of the initial weights and the batches.
    verbose : bool, default=False
        Show a progress bar with the loss terms.
    optimizer : torch optimiser class or None, default=None
        Replaces Adam. Give its arguments with ``set_params(optimizer__momentum=0.9)``.
    callbacks : list of skorch callbacks or None, default=None
        They see each stage of the final fit, and an epoch is 25 steps. A scheduler replaces the
        fall of the learning rate. See :doc:`/torch`.
    warm_start : bool, default=False
        Continue from the last fit's weights and its values of "auto", with a fresh optimiser.
    input_dtype : str or torch.dtype, default="auto"
        The type in which a ``module`` gets X, such as "int64". "auto" casts integers to floats,
        except in a mapping or a Dataset, and for a module that starts with an embedding.
    mixed_precision : bool, default=False
        Train a ``module`` under bfloat16 autocast. The penalty stays in single precision.
    chunk_size : int or "auto", default="auto"
        Rows in one pass through a ``module``. A larger batch goes through in chunks, with the same
        gradient. "auto" is what takes about 1 GB, and at least 32.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    environments_ : ndarray of shape (n_environments,)
        The sorted labels of the training environments.
    penalty_weight_ : float
        The weight that was used.
    coef_, intercept_ : ndarray of shape (n_logits, n_features) and (n_logits,)
        For a linear model, its parameters in the units of X.
    coefs_, intercepts_ : list of ndarray
        For a built-in network, each layer's parameters.
    module_ : torch.nn.Module
        The trained copy of ``module``, on the CPU.
    history_ : list of dict
        The stage, the step and each weighted loss term, every 10 steps of L-BFGS or 25 of Adam.
    solver_ : str
        The solver that was used.
    n_iter_ : int
        Optimiser steps over all stages.
    n_features_in_ : int
        Number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X had string column names.

    See Also
    --------
    CLOvEClassifier : Trains for calibration in every environment.

    Examples
    --------
    >>> from skunderspec import MultiEnvironmentClassifier
    >>> from skunderspec.datasets import make_two_bit
    >>> data = make_two_bit(random_state=0)
    >>> model = MultiEnvironmentClassifier("vrex", penalty_weight=1000, random_state=0)
    >>> model = model.fit(data.X, data.y, groups=data.groups)
    >>> print(f"{model.score(data.X_test, data.y_test):.2f}")
    0.75

    References
    ----------
    Arjovsky, Bottou, Gulrajani and Lopez-Paz, "Invariant Risk Minimization".

    Krueger et al., "Out-of-Distribution Generalization via Risk Extrapolation (REx)".

    Sagawa, Koh, Hashimoto and Liang, "Distributionally Robust Neural Networks for Group Shifts".

    Sun and Saenko, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation".
    """

    _rules: ClassVar = {**ENVIRONMENT_NETWORK_RULES, "penalty": one_of(*_DEFAULT_WEIGHTS)}

    def __init__(
        self,
        penalty: str = "irm",
        *,
        hidden_layer_sizes: Sequence[int] = (),
        module: Any = None,
        penalty_weight: float | str = "auto",
        warm_up: int = 0,
        alpha: float | str = "auto",
        solver: str = "auto",
        batch_size: int | str = "auto",
        learning_rate_init: float | str = "auto",
        max_iter: int | str = "auto",
        tol: float = 1e-4,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        device: Any = "cpu",
        random_state: Any = None,
        verbose: bool = False,
        optimizer: Any = None,
        callbacks: Sequence[Any] | None = None,
        warm_start: bool = False,
        input_dtype: Any = "auto",
        mixed_precision: bool = False,
        chunk_size: int | str = "auto",
    ) -> None:
        self.penalty = penalty
        self.hidden_layer_sizes = hidden_layer_sizes
        self.module = module
        self.penalty_weight = penalty_weight
        self.warm_up = warm_up
        self.alpha = alpha
        self.solver = solver
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.max_iter = max_iter
        self.tol = tol
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.device = device
        self.random_state = random_state
        self.verbose = verbose
        self.optimizer = optimizer
        self.callbacks = callbacks
        self.warm_start = warm_start
        self.input_dtype = input_dtype
        self.mixed_precision = mixed_precision
        self.chunk_size = chunk_size

    @fit_method
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        validation_data: tuple[Any, ...] | None = None,
    ) -> Self:
        """Train on rows from several environments.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training rows. With ``module``, each row may have any shape, and X may be a mapping of
            arrays or a torch Dataset.
        y : array-like of shape (n_samples,)
            Class labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each row counts in the loss.
        groups : array-like of shape (n_samples,), default=None
            Each row's environment. Without it, all rows are one environment, with a warning.
        validation_data : tuple, default=None
            ``(X, y)`` or ``(X, y, groups)``, rows of your own for early stopping and callbacks.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        problem = self._check_problem(X, y, sample_weight, groups, None, validation_data)
        is_dro = self.penalty == "group_dro"
        if is_dro and self.solver == "lbfgs":
            raise ValueError(
                "penalty='group_dro' changes the loss at every step, which solver='lbfgs' cannot "
                "follow. Use solver='auto' or 'adam'."
            )
        # GroupDRO is meant for small environments, often one for each class and attribute.
        if not is_dro or len(self.environments_) == 1:
            self._warn_of_environments(problem.rows, groups)
        weight = resolve(self.penalty_weight, _DEFAULT_WEIGHTS[self.penalty])

        trainer = self._make_trainer(problem)
        with trainer.isolated():
            problem = replace(problem, allow_lbfgs=not is_dro)
            learner = Learner(trainer, problem, penalised=weight != 0)
            learner.penalty_weight = weight
            if problem.start is None:
                learner.start(self.warm_up)
            loss = _PenalisedLoss(self.penalty, weight, learner)
            stage = self.penalty if weight else "plain"
            learner.run(stage, loss, with_features=stage == "coral")
            if stage != "group_dro":
                learner.match_rare_classes()
            warn_if_unfinished(learner, loss, self.penalty)
        self._keep(learner)
        return self


class _PenalisedLoss:
    """The log loss, and the method's weighted penalty."""

    def __init__(self, method: str, weight: float, learner: Learner) -> None:
        self.task, self.weight = learner.task, weight
        self.penalty: nn.Module
        if method == "irm":
            self.penalty = IRMv1Loss(unbiased=learner.batches.sampled)
        elif method == "group_dro" and weight:
            self.penalty = GroupDROLoss(len(learner.batches.counts), step_size=weight)
            self.penalty.to(learner.device)
            self.weight = 1.0
        else:
            self.penalty = CORALLoss() if method == "coral" else VRExLoss()

    def __call__(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        terms = self.task.loss(logits, batch)
        if not self.weight:
            return terms
        rows = batch["rows"]._replace(counts=batch["counts"])
        if isinstance(self.penalty, GroupDROLoss) and "held_out" in batch:
            # Validation rows may come from environments that have no weight of their own.
            penalty = rows.means(log_losses(logits, batch["y"])).max() - terms["log_loss"]
        elif isinstance(self.penalty, CORALLoss):
            penalty = self.penalty(batch["features"].T, rows)
        else:
            penalty = self.penalty(logits.T, batch["y"], rows)
        return {**terms, "penalty": self.weight * penalty}
