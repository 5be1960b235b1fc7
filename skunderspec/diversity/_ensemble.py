"""The diverse ensemble of Teney et al."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skunderspec._evidence import find_units
from skunderspec._nn.estimator import ModuleEstimator, check_fitted_inputs, unpack_validation_data
from skunderspec._nn.inputs import Matrix, row_size
from skunderspec._nn.module_inputs import ModuleInputs
from skunderspec._nn.runtime import training_device
from skunderspec._nn.scale_warning import warn_of_scale
from skunderspec._nn.schedule import Schedule
from skunderspec._nn.settings import NETWORK_RULES, Settings
from skunderspec._nn.training import Trainer
from skunderspec._parameters import (
    AUTO,
    BOOLEAN,
    Rule,
    check_parameter,
    fit_method,
    integer,
    number,
    one_of,
)
from skunderspec._validation import (
    check_labels,
    check_sample_weight,
    encode_groups,
    encode_labels,
    find_classes,
)
from skunderspec.diversity._algorithm import Masks, distill
from skunderspec.diversity._cues import Cues
from skunderspec.diversity._diagnosis import Diagnosis, assess, input_names
from skunderspec.diversity._features import Features
from skunderspec.diversity._manifold import MANIFOLD
from skunderspec.diversity._member_classifier import MemberClassifier
from skunderspec.diversity._members import Members, class_probabilities
from skunderspec.diversity._migrations import migrate_ensemble
from skunderspec.diversity._request import MAX_MEMBERS, Request
from skunderspec.diversity._selection import (
    SCORING,
    Judge,
    choose,
    choose_without_labels,
    most_telling_rows,
)
from skunderspec.diversity._side_inputs import (
    FEATURE_GROUPS,
    SideInputs,
    check_other_rows,
    unwrap,
    usable_sites,
)
from skunderspec.diversity._stacks import NO_GRADIENTS
from skunderspec.diversity._stages import Fit, run_stages
from skunderspec.diversity._task import MemberTask
from skunderspec.diversity._unlabeled import unseen_rows
from skunderspec.diversity._warnings import warn_if_out_of_domain
from skunderspec.shortcuts._comparison import Comparison


class DiverseEnsembleClassifier(ClassifierMixin, ModuleEstimator):
    r"""Networks that explain the same labels in different ways.

    With :math:`g_m` the input gradient of member :math:`m`, the :math:`M` members minimise

    .. math::

        \frac{1}{M} \sum_m \ell(y, f_m)
        + \frac{w_\text{independence}}{M^2} \sum_{m \ne n} \cos^2(g_m, g_n)
        + \frac{w_\text{manifold}}{M} \sum_m \lVert \operatorname{proj}(x, g_m) - g_m \rVert^2

    so that they rely on different cues; ``independence`` can replace the cosine. Use
    :meth:`diagnose` to see how many explanations there are, and :meth:`select` or :meth:`distill`
    to keep the one that holds at the target. :doc:`/diversity` lists the changes from the paper.

    Parameters
    ----------
    n_estimators : int or "auto", default="auto"
        The number of members, at most 256. "auto" takes one for each cue that it finds. If it
        finds fewer than two, it takes the data's intrinsic dimension for each class after the
        first, kept between 2 and 12, or 2 under "prediction".
    hidden_layer_sizes : tuple of int, default=(16,)
        The widths of each member's leaky-ReLU layers. ``()`` gives linear members. Built-in
        members scale the columns of X themselves.
    module : torch.nn.Module or callable, default=None
        Your own architecture for the members, or a class or function that builds it. It gets
        batches of X unscaled and in their own shape, and returns one logit per class, or a single
        one for two classes. It is copied, never trained in place. Give a class its arguments with
        ``set_params(module__width=32)``.
    independence : {"auto", "support", "cosine", "prediction", "reweighting"}, default="auto"
        What keeps members apart. "support": they rely on unrelated groups of inputs. "cosine":
        their input gradients are orthogonal, as in the paper. "prediction": their predictions on
        ``X_unlabeled`` are independent. "reweighting": the rows are weighted so that a shortcut
        tells nothing, and one member learns the label and another the shortcut. "auto" takes the
        kind whose cues held-out rows bear out best, or "cosine" if it finds none. Token ids,
        mappings and Datasets need "prediction".
    independence_weight : float or "auto", default="auto"
        The weight of that penalty. "auto" is 1 for "prediction", 10 for "cosine" between linear
        members, and 100 otherwise.
    manifold : {"pca", "vae"}, ManifoldProjector, FrozenEstimator or None, default="pca"
        The surface that the gradients should follow. It is fitted on the labelled and unlabeled
        rows after scaling their columns. A frozen projector is used as it is, in the units of X.
    manifold_weight : float or "auto", default="auto"
        The weight of the soft constraint, with gradients measured per typical spread of a
        feature, so that the units of X do not matter. "auto" is 1 for "cosine" between
        members that are not linear, 0 for "prediction" and on independent components, and 0.01
        otherwise.
    manifold_constraint : {"soft", "hard"}, default="soft"
        "soft" penalises gradients that leave the manifold. "hard", meant for linear members,
        projects the gradients and asks that the projections be independent.
    fine_tune : bool, default=True
        Finish by training each member without penalties on its own inputs. Members under
        "prediction" or "reweighting" have no inputs of their own, and skip this.
    per_row_masks : bool, default=False
        Divide the inputs among the members anew in each row, as the paper does. Try it with a
        ``module`` that can follow a cue from place to place. Otherwise one division for all
        rows is quicker and more accurate.
    feature_groups : array-like of int, default=None
        Each feature's group, such as its image region, in the shape of one row of X. Members
        divide whole groups among themselves, and attributions are summed per group. A feature
        marked -1, such as a question vector, is under no constraint and all members see it.
    alpha : float or "auto", default="auto"
        Each member's mean loss gets ``alpha / 2`` times the sum of its squared weights and
        biases. "auto" is 0.001, or 0 for a large ``module``, which is taken to be pretrained.
        Under "reweighting" it is higher if the heavy rows are few beside the features.
    batch_size : int or "auto", default="auto"
        Rows per step. "auto" is 256, or as few as 32 for a large ``module``.
    learning_rate_init : float or "auto", default="auto"
        Adam's rate, which falls to zero over the second half of each stage. "auto" is 0.02 for
        linear members and 0.005 for others, or less for a module with many weights.
    max_iter : int or "auto", default="auto"
        Optimiser steps per stage. "auto" makes 30 passes over the rows, in 300 to 2,000 steps,
        or 15 for the members if no cues are found. A large module gets one pass, in at least 100
        steps.
    early_stopping : bool, default=False
        Hold out some training rows, and end a stage when its loss on them stops falling.
    validation_fraction : float, default=0.1
        The share of rows held out for that.
    n_iter_no_change : int, default=10
        How many checks, 25 steps apart, may pass without a gain.
    tol : float, default=1e-4
        The smallest gain that counts.
    optimizer : torch optimiser class or None, default=None
        Replaces Adam. Give its arguments with ``set_params(optimizer__momentum=0.9)``.
    callbacks : list of skorch callbacks or None, default=None
        They see each stage of the baseline and the members, but not the screening of cues or the
        merges of :meth:`distill`. An epoch is 25 steps, and a score is that of the members' mean
        logits. See :doc:`/torch`.
    warm_start : bool, default=False
        Continue the baseline and the members' last stage, with the last fit's cues and its values
        of "auto", and a fresh optimiser.
    input_dtype : str or torch.dtype, default="auto"
        The type in which a ``module`` gets X, such as "int64". "auto" casts integers to floats,
        except in a mapping or a Dataset, and for a module that starts with an embedding.
    mixed_precision : bool, default=False
        Train a ``module`` under bfloat16 autocast. The penalties stay in single precision.
    device : str or torch.device, default="cpu"
        "cpu", "cuda", or "auto" for a GPU if there is one.
    random_state : int or RandomState, default=None
        Seeds every draw.
    verbose : bool, default=False
        Show a progress bar for each stage.

    Attributes
    ----------
    cues_ : Cues
        What the search for cues found, and on what evidence. None in a file of release 0.1.0.
    n_estimators_ : int
        The number of members.
    independence_ : str
        The kind of independence that was used.
    independence_weight_, manifold_weight_ : float
        The weights that were used; 0 if there was no soft constraint.
    baseline_ : MemberClassifier
        The same network, trained with no constraint.
    best_estimator_ : MemberClassifier
        What :meth:`distill` chose in a fit with ``X_val``, or else the member that the sites
        single out. If there is one, it makes the predictions.
    history_ : list of dict
        The stage, the step and the mean of each loss term, every 25 steps.
    n_iter_ : int
        The optimiser steps of all stages.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if X was a data frame.

    Examples
    --------
    >>> from skunderspec import DiverseEnsembleClassifier
    >>> from skunderspec.datasets import make_redundant_cues
    >>> data = make_redundant_cues(1000, n_cues=3, random_state=0)
    >>> ensemble = DiverseEnsembleClassifier(random_state=0).fit(data.X, data.y)
    >>> ensemble.n_estimators_, ensemble.independence_
    (3, 'support')
    >>> model = ensemble.select(data.X_target[0], data.y_target[0])
    >>> for fitted in ensemble.baseline_, model:
    ...     print(f"{fitted.score(data.X_test[0], data.y_test[0]):.1f}")
    0.7
    1.0

    References
    ----------
    Teney, Peyrard and Abbasnejad, "Predicting is not Understanding: Recognizing and Addressing
    Underspecification in Machine Learning".

    Lee, Yao and Finn, "Diversify and Disambiguate: Learning From Underspecified Data".
    """

    __metadata_request__fit: ClassVar = dict.fromkeys(
        ("X_unlabeled", "X_val", "y_val", "validation_data", "groups", "clusters"), True
    )
    _rules: ClassVar[dict[str, Rule]] = {
        **NETWORK_RULES,
        "n_estimators": AUTO | integer(1, MAX_MEMBERS),
        "independence": one_of("auto", "support", "cosine", "prediction", "reweighting"),
        "independence_weight": AUTO | number(0),
        "manifold": MANIFOLD,
        "manifold_weight": AUTO | number(0),
        "manifold_constraint": one_of("soft", "hard"),
        "fine_tune": BOOLEAN,
        "per_row_masks": BOOLEAN,
        "feature_groups": FEATURE_GROUPS,
        "alpha": AUTO | number(0),
        "learning_rate_init": AUTO | number(0, strict=True),
        "max_iter": AUTO | integer(1),
    }
    cues_: Cues | None
    baseline_: MemberClassifier
    _features: Features | None  # None for token ids, mappings and Datasets
    _fit: Fit
    _migrate = staticmethod(migrate_ensemble)

    def __init__(
        self,
        n_estimators: int | str = "auto",
        *,
        hidden_layer_sizes: Sequence[int] = (16,),
        module: torch.nn.Module | Callable[[], torch.nn.Module] | None = None,
        independence: str = "auto",
        independence_weight: float | str = "auto",
        manifold: Any = "pca",
        manifold_weight: float | str = "auto",
        manifold_constraint: str = "soft",
        fine_tune: bool = True,
        per_row_masks: bool = False,
        feature_groups: ArrayLike | None = None,
        alpha: float | str = "auto",
        batch_size: int | str = "auto",
        learning_rate_init: float | str = "auto",
        max_iter: int | str = "auto",
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
        optimizer: Callable[..., torch.optim.Optimizer] | None = None,
        callbacks: Sequence[Any] | None = None,
        warm_start: bool = False,
        input_dtype: str | torch.dtype = "auto",
        mixed_precision: bool = False,
        device: str | torch.device = "cpu",
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_estimators = n_estimators
        self.hidden_layer_sizes = hidden_layer_sizes
        self.module = module
        self.independence = independence
        self.independence_weight = independence_weight
        self.manifold = manifold
        self.manifold_weight = manifold_weight
        self.manifold_constraint = manifold_constraint
        self.fine_tune = fine_tune
        self.per_row_masks = per_row_masks
        self.feature_groups = feature_groups
        self.alpha = alpha
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.max_iter = max_iter
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.optimizer = optimizer
        self.callbacks = callbacks
        self.warm_start = warm_start
        self.input_dtype = input_dtype
        self.mixed_precision = mixed_precision
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @fit_method
    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        X_unlabeled: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        validation_data: tuple[Any, ...] | None = None,
    ) -> Self:
        """Find the cues, and train the baseline and the members.

        In a search, pass ``X_unlabeled``, ``X_val`` and ``y_val`` as tuples of one, such as
        ``(rows,)``, so that they are never sliced with the folds.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows. With a ``module`` they may have any shape, and X may be a mapping of
            arrays or a torch Dataset.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row in the loss. A row of weight 0 is left out.
        groups : array-like of shape (n_samples,), default=None
            The site of each row. If the sites show a shortcut, the member that does without it
            becomes ``best_estimator_``. Groups of fewer than 5 rows on average are ignored.
        clusters : array-like of shape (n_samples,), default=None
            The patient or slide of each row. The search for cues never splits one between its
            training and held-out rows, and counts it once. It finds near copies by itself.
        X_unlabeled : array-like or sparse matrix, default=None
            Rows without labels, as varied as those expected in use. Under "prediction", a fifth
            of them, up to 1,000, is kept out of training, for evidence.
        X_val, y_val : array-like, default=None
            Labelled rows from the target environment. If given, the fit ends with :meth:`distill`,
            and :meth:`predict` uses the result.
        validation_data : tuple, default=None
            ``(X, y)``, rows of the training environment for early stopping and callbacks.

        Returns
        -------
        self : DiverseEnsembleClassifier
            The fitted ensemble.
        """
        is_warm, request = self._is_warm, Request.of(vars(self))
        X = self._check_training_inputs(X)
        labels = check_labels(y, X.shape[0])
        weights = check_sample_weight(sample_weight, X.shape[0])
        if isinstance(X, ModuleInputs):
            request.refuse_gradients(self.feature_groups)
        request.refuse_too_wide(row_size(X), self.feature_groups)
        if not is_warm:
            self.classes_ = find_classes(labels, weights)[0]
        codes, used = np.zeros(len(labels), dtype=np.intp), np.flatnonzero(weights)
        codes[used] = encode_labels(labels[used], self.classes_, len(used))
        if not is_warm:
            is_opaque = isinstance(X, ModuleInputs)
            self._features = (
                None if is_opaque else Features.of(X, codes, weights, self.feature_groups)
            )
        elif self._features is not None:
            names = getattr(self, "feature_names_in_", None)
            self._features.refuse_changed_columns(X, weights, names)
        if clusters is not None:
            clusters = encode_groups(clusters, len(codes), "clusters").codes
        side = SideInputs(
            self._check_unlabeled(X_unlabeled, is_warm),
            usable_sites(groups, weights),
            clusters,
            getattr(self, "feature_names_in_", None),
            self.random_state,
        )
        judge = self._judge(X_val, y_val)

        trainer = self._trainer()
        with trainer.isolated():
            earlier = (self._fit, self.baseline_._network, self.cues_) if is_warm else None
            schedule = self._fit.schedule if is_warm else None
            task = self._task(trainer, X, codes, weights, schedule, validation_data, clusters)
            fit, baseline, self.cues_ = run_stages(
                request, task, self._features, side, self.device, earlier
            )
            self._keep(fit, baseline)
            self.__dict__.pop("best_estimator_", None)
            if judge is not None:
                self.best_estimator_ = self._choose(judge, task)
            elif fit.shown_by == "sites" and fit.plan.stable_member is not None:
                self.best_estimator_ = self.select()
        self._record(trainer)
        return self

    def _check_unlabeled(self, X_unlabeled: Any, is_warm: bool) -> Matrix | None:
        if X_unlabeled is not None:
            return self._check_other(X_unlabeled, "X_unlabeled")
        independence = self.independence_ if is_warm else self.independence
        if independence == "prediction" or self._features is None:
            raise ValueError(
                "independence='prediction' compares the members on unlabeled rows, and is the only "
                "kind for token ids, mappings and Datasets. Pass X_unlabeled to fit, or use "
                "independence='auto' on an array of floats."
            )
        return None

    def _trainer(self) -> Trainer:
        device = training_device(self.device)
        return Trainer(Settings.of(self), self._make_generator(), device, len(self.classes_))

    def _task(
        self,
        trainer: Trainer,
        X: Matrix,
        y: np.ndarray,
        weights: np.ndarray,
        earlier: Schedule | None,
        own_rows: Any = None,
        clusters: np.ndarray | None = None,
    ) -> MemberTask:
        validation = None
        if own_rows is not None:
            validation = self._labelled(*unpack_validation_data(own_rows)[:2], "validation_data")
        statistics = self._features.statistics if self._features else None
        return MemberTask.prepare(
            trainer,
            X,
            y,
            weights,
            statistics,
            validation=validation,
            clusters=clusters,
            earlier=earlier,
        )

    def _keep(self, fit: Fit, baseline: Members) -> None:
        self._fit, self.baseline_ = fit, MemberClassifier._from(self, baseline, ())
        self.n_estimators_, self.independence_ = fit.plan.n_members, fit.plan.independence
        self.independence_weight_ = fit.plan.independence_weight
        self.manifold_weight_ = fit.plan.manifold_weight

    @property
    def _members(self) -> Members:
        return self._fit.members

    def predict_proba(self, X: Any) -> np.ndarray:
        """Combine the members, or use ``best_estimator_`` if the fit chose one.

        It is tuned to match the baseline in the training environment, so it leans on the same cues.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            In the order of ``classes_``.
        """
        X = self._check(X)
        if hasattr(self, "best_estimator_"):
            return self.best_estimator_._probabilities(X)
        chunks = self._members.logit_chunks(X, self.device)
        combined = np.concatenate([self._fit.combination.probabilities(chunk) for chunk in chunks])
        if not self._fit.combination.baseline_share:
            return combined
        return self._fit.combination.mix(combined, self.baseline_._probabilities(X))

    def predict(self, X: Any) -> np.ndarray:
        """Give the most probable label under :meth:`predict_proba`, of shape (n_samples,)."""
        codes = self.predict_proba(X).argmax(axis=1)
        return self.classes_[codes]

    def predict_proba_members(self, X: Any) -> np.ndarray:
        """Give each member's probabilities, of shape (n_members, n_samples, n_classes)."""
        X = self._check(X)
        return self._members.probabilities(X, self.device)

    def predict_members(self, X: Any) -> np.ndarray:
        """Give each member's labels, of shape (n_members, n_samples)."""
        X = self._check(X)
        chunks = self._members.logit_chunks(X, self.device)
        return self.classes_[np.hstack([class_probabilities(c).argmax(axis=-1) for c in chunks])]

    def member(self, index: int) -> MemberClassifier:
        """Give one member as a classifier, if you choose by knowledge and not by labels.

        Parameters
        ----------
        index : int
            Its number, as in :meth:`diagnose` and :meth:`predict_members`.

        Returns
        -------
        model : MemberClassifier
            A fitted classifier. It has ``module_`` if the ensemble has a ``module``.
        """
        check_is_fitted(self)
        check_parameter("index", index, integer(-self.n_estimators_, self.n_estimators_ - 1))
        index = int(index) % self.n_estimators_
        return MemberClassifier._from(self, self._members.subset([index]), (index,))

    def input_gradients(self, X: Any) -> np.ndarray:
        """Differentiate each member's logit with respect to X.

        With more than two classes, this is the predicted class's logit minus the mean logit.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        gradients : ndarray of shape (n_members, n_samples, n_features)
            In the units of X. Rows of another shape keep it.
        """
        X = self._check(X)
        return self._members.gradients(X, self.device)

    def attributions(self, X: Any) -> np.ndarray:
        """Measure how much each member relies on each feature, or on each of ``feature_groups``.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        attributions : ndarray of shape (n_members, n_samples, n_features or n_groups)
            The absolute gradient times the feature's standard deviation, summed within each
            group. Groups come in the order of their numbers, and features marked -1 are left out.
        """
        X = self._check(X)
        if self._features is None:
            raise ValueError(NO_GRADIENTS)
        return self._features.attributions(self._members, X, self.device)

    def select(
        self,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
        *,
        scoring: str | Callable[..., float] | None = None,
        sample_weight_val: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> MemberClassifier:
        """Pick the best of the members and the baseline, which wins a tie.

        With no labels, this is the member that does without a shortcut that the fit's sites or
        unlabeled rows show. If they single out none, it warns and gives the baseline.

        If the unlabeled rows of the fit showed no shift (``cues_.shows_no_shift``) and there is
        no ``scoring``, a member must be more accurate than the baseline by more than luck.

        Parameters
        ----------
        X_val : array-like or sparse matrix of shape (n_val, n_features), default=None
            Rows from the target environment. :meth:`rows_to_label` helps to choose them.
        y_val : array-like of shape (n_val,), default=None
            Their labels.
        scoring : str or callable, default=None
            Any scikit-learn scoring. The default is accuracy, or the AUC if no model is clearly
            more accurate than a constant, as with a rare class.
        sample_weight_val : array-like of shape (n_val,), default=None
            The weight of each of those rows in the score.
        clusters : array-like of shape (n_val,), default=None
            The patient or slide of each of those rows, which counts as one piece of evidence.

        Returns
        -------
        model : MemberClassifier
            A fitted classifier. The ensemble is left as it was.
        """
        check_is_fitted(self)
        if judge := self._judge(X_val, y_val, scoring, sample_weight_val, clusters):
            return self._choose(judge)
        index, baseline = self._fit.plan.stable_member, self._baseline()
        member = None if index is None else self.member(index)
        return choose_without_labels(baseline, member, self._fit.shown_by is not None)

    def distill(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any,
        y_val: ArrayLike,
        scoring: str | Callable[..., float] | None = None,
        sample_weight_val: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> MemberClassifier:
        """Merge the cues of the best members into one new network, for as long as that helps.

        The result never scores less on the validation rows than that of :meth:`select`. Token ids,
        mappings and Datasets have no features to merge, so there the two are the same.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.
        X_val : array-like or sparse matrix of shape (n_val, n_features)
            Rows from the target environment.
        y_val : array-like of shape (n_val,)
            Their labels.
        scoring : str or callable, default=None
            As in :meth:`select`.
        sample_weight_val, clusters : array-like of shape (n_val,), default=None
            As in :meth:`select`.

        Returns
        -------
        model : MemberClassifier
            A fitted classifier. The ensemble is left as it was.
        """
        X, judge = self._check(X), self._judge(X_val, y_val, scoring, sample_weight_val, clusters)
        if judge is None:
            raise ValueError("distill needs X_val and y_val. Without labels, use select().")
        codes = encode_labels(y, self.classes_, X.shape[0])
        weights, trainer = check_sample_weight(sample_weight, X.shape[0]), self._trainer().trial()
        with trainer.isolated():
            return self._choose(judge, self._task(trainer, X, codes, weights, self._fit.schedule))

    def _choose(self, judge: Judge, task: MemberTask | None = None) -> MemberClassifier:
        masks = self._fit.masks
        return choose(
            judge,
            self._baseline(),
            [self.member(m) for m in range(self.n_estimators_)],
            class_shares=self._fit.class_shares,
            needs_proof=self.cues_ is not None and self.cues_.shows_no_shift,
            distill=partial(self._distilled, masks, task) if task and masks else None,
        )

    def _baseline(self) -> MemberClassifier:
        """On the ensemble's present device."""
        return MemberClassifier._from(self, self.baseline_._network, ())

    def _distilled(self, masks: Masks, task: MemberTask, judge: Judge) -> MemberClassifier:
        def score(network: Members) -> tuple[float, ...]:
            return judge.score(MemberClassifier._from(self, network, ()))

        return MemberClassifier._from(self, *distill(self._members, masks, task, score))

    def rows_to_label(self, X_unlabeled: Any, n_rows: int = 20) -> np.ndarray:
        """Name the rows whose labels would best tell the members and the baseline apart.

        The models disagree on these rows, so a score on them suits :meth:`select` but is no
        estimate of accuracy.

        Parameters
        ----------
        X_unlabeled : array-like or sparse matrix of shape (n_unlabeled, n_features)
            Rows from the target environment.
        n_rows : int, default=20
            How many you can label.

        Returns
        -------
        positions : ndarray of shape (n_rows,)
            Positions in ``X_unlabeled``, the most useful first.
        """
        check_is_fitted(self)
        rows = self._check_other(X_unlabeled, "X_unlabeled")
        check_parameter("n_rows", n_rows, integer(1, rows.shape[0]))
        members = self._members.probabilities(rows, self.device)
        return most_telling_rows(
            np.vstack([members, [self.baseline_._probabilities(rows)]]), n_rows
        )

    def diagnose(
        self,
        X_val: Any,
        y_val: ArrayLike,
        *,
        X_unlabeled: Any,
        tolerance: float | str = "auto",
        min_disagreement: float = 0.1,
        feature_names: Sequence[str] | None = None,
        clusters: ArrayLike | None = None,
    ) -> Diagnosis:
        """Count and describe the members that explain the labels in different ways.

        Parameters
        ----------
        X_val : array-like or sparse matrix of shape (n_val, n_features)
            Held-out rows from the *training* environment.
        y_val : array-like of shape (n_val,)
            Their labels.
        X_unlabeled : array-like or sparse matrix of shape (n_unlabeled, n_features)
            Rows from outside it. They may be those given to :meth:`fit`: any that the members
            were trained to disagree on are recognised, and left out of the count.
        tolerance : float or "auto", default="auto"
            With "auto", a member fits if it clearly beats chance and is as accurate as a constant,
            since the right cue may be weaker than the shortcut. With a number, it fits if its
            accuracy is within that of the best, the baseline's included.
        min_disagreement : float, default=0.1
            Two members are distinct if the share of rows on which they disagree is at least this
            much higher among the unlabeled rows than among the validation rows, and by more than
            sampling noise. The shares are scaled as if all classes were equally frequent. What
            an offset in each member's inputs would explain does not count.
        feature_names : array-like of str, default=None
            A name for each feature, or for each of ``feature_groups``, such as a vectoriser's
            ``get_feature_names_out()``. By default a data frame's column names.
        clusters : array-like of shape (n_val,), default=None
            The patient or slide of each validation row, which counts as one piece of evidence.

        Returns
        -------
        report : Diagnosis
            Print it for a summary. ``report.degree`` is the number of distinct members that fit.
        """
        check_is_fitted(self)
        check_parameter("tolerance", tolerance, AUTO | number(0, 1))
        check_parameter("min_disagreement", min_disagreement, number(0, 1))
        features, columns = self._features, getattr(self, "feature_names_in_", None)
        names = input_names(feature_names, features, columns, self._row_shape)
        (X, y), others = self._labelled(X_val, y_val), self._check_other(X_unlabeled, "X_unlabeled")
        inside, outside = (self._members.probabilities(rows, self.device) for rows in (X, others))
        baseline = self.baseline_._probabilities(X)
        warn_if_out_of_domain(inside, baseline[None], y, self.cues_)
        is_unseen = unseen_rows(others, self._fit.seen)
        units = find_units(unwrap(X_val), clusters, y=y), find_units(unwrap(X_unlabeled))[is_unseen]
        return assess(
            Comparison(inside, y, outside[:, is_unseen], *units),
            float(np.mean(baseline.argmax(axis=1) == y)),
            outside,
            is_unseen=is_unseen,
            tolerance=tolerance,
            min_disagreement=min_disagreement,
            reliance=features.reliance(self._members, X, self.device) if features else None,
            feature_names=names,
            classes=self.classes_.tolist(),
            shortcuts=self.cues_._names("shortcut") if self.cues_ else [],
        )

    def _check(self, X: Any) -> Matrix:
        check_is_fitted(self)
        return check_fitted_inputs(self, X, has_module=self._members.has_modules)

    def _check_other(self, rows: Any, name: str) -> Matrix:
        checked = check_other_rows(self, rows, name, has_module=self.module is not None)
        if self._features is not None:
            warn_of_scale(checked, name, self._features.statistics, self._features.spreads)
        return checked

    def _labelled(self, X: Any, y: Any, name: str = "X_val") -> tuple[Matrix, np.ndarray]:
        rows, y_name = self._check_other(X, name), "y_val" if name == "X_val" else f"y of {name}"
        return rows, encode_labels(unwrap(y), self.classes_, rows.shape[0], y_name)

    def _judge(
        self, X_val: Any, y_val: Any, scoring: Any = None, weights: Any = None, clusters: Any = None
    ) -> Judge | None:
        check_parameter("scoring", scoring, SCORING)
        if all(given is None for given in (X_val, y_val, scoring, weights, clusters)):
            return None
        if X_val is None or y_val is None:
            raise ValueError(
                "Scoring the members takes rows and their labels. Pass both X_val and y_val."
            )
        X, y = self._labelled(X_val, y_val)
        weights, units = (
            check_sample_weight(weights, len(y)),
            find_units(unwrap(X_val), clusters, y=y),
        )
        return Judge(X, y, weights, units, scoring, (unwrap(X_val), self.classes_[y]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = self.module is not None
        return tags
