"""The diverse ensemble of Teney et al."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skunderspec._nn.inputs import Matrix, check_inputs
from skunderspec._nn.settings import NETWORK_RULES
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
from skunderspec._saving import Saved
from skunderspec._validation import check_labels, check_sample_weight, encode_labels, find_classes
from skunderspec.diversity._attribution import (
    attributions,
    importances_and_overlap,
    scaled_gradients,
)
from skunderspec.diversity._combination import fit_combination
from skunderspec.diversity._constraints import MANIFOLD, build_objective
from skunderspec.diversity._diagnosis import Diagnosis, largest_rival_set
from skunderspec.diversity._groups import Grouping
from skunderspec.diversity._masks import find_masks
from skunderspec.diversity._member_classifier import MemberClassifier
from skunderspec.diversity._members import to_probabilities
from skunderspec.diversity._objective import unconstrained
from skunderspec.diversity._sample import Sample, draw_sample
from skunderspec.diversity._selection import Validation, merge_best, most_telling_rows, ranked
from skunderspec.diversity._side_inputs import (
    FEATURE_GROUPS,
    check_feature_groups,
    check_other_rows,
    describe_columns,
    unwrap,
    warn_of_scale,
)
from skunderspec.diversity._start import MAX_MEMBERS, best_of_trials, choose_start
from skunderspec.diversity._trainer import Trainer
from skunderspec.metrics import disagreement

_MAX_COMBINATION_ROWS = 10_000


class DiverseEnsembleClassifier(Saved, ClassifierMixin, BaseEstimator):
    """Networks that explain the same labels in different ways.

    The members train together, under penalties that make them rely on different cues. Use
    :meth:`diagnose` to see how many explanations there are, and :meth:`select` or :meth:`distill`
    to keep the one that holds on a few labelled rows from the target domain. This is the method
    of Teney, Peyrard and Abbasnejad, "Predicting is not Understanding: Recognizing and Addressing
    Underspecification in Machine Learning", with the changes that :doc:`/diversity` describes.

    Parameters
    ----------
    n_estimators : int or "auto", default="auto"
        The number of members, at most 256. "auto" takes one for each cue that it finds. If it
        finds fewer than two, it takes the data's intrinsic dimension for each class after the
        first, kept between 2 and 12.
    hidden_layer_sizes : tuple of int, default=(16,)
        The widths of each member's leaky-ReLU layers. ``()`` gives linear members. Built-in
        members scale the columns of X themselves.
    module : torch.nn.Module or callable, default=None
        Your own architecture for the members, or a class or function that builds it. It gets
        batches of X unscaled and in their own shape, and returns one logit per class, or a single
        one for two classes. It is copied, never trained in place.
    independence : {"auto", "support", "cosine", "prediction"}, default="auto"
        What keeps members apart. "support": they rely on unrelated groups of inputs. "cosine":
        their input gradients are orthogonal, as in the paper. "prediction": their predictions on
        ``X_unlabeled`` are independent. "auto" takes "support" if at least two groups predict
        the label, else "prediction" if the unlabeled rows show cues in new combinations, else
        "cosine".
    independence_weight : float or "auto", default="auto"
        The weight of that penalty. "auto" is 1 for "prediction", 10 for "cosine" between linear
        members, and 100 otherwise.
    manifold : {"pca", "vae"}, ManifoldProjector, FrozenEstimator or None, default="pca"
        The surface that the gradients should follow. It is fitted on the labelled and unlabeled
        rows after scaling their columns. A frozen projector is used as it is, in the units of X.
    manifold_weight : float or "auto", default="auto"
        The weight of the soft constraint, with gradients measured per typical spread of a
        feature, so that the units of X do not matter. "auto" is 1 for "cosine" between
        members that are not linear, and 0.01 otherwise.
    manifold_constraint : {"soft", "hard"}, default="soft"
        "soft" penalises gradients that leave the manifold. "hard", meant for linear members,
        projects the gradients and asks that the projections be independent.
    fine_tune : bool, default=True
        Finish by training each member without penalties on its own inputs. Members under
        "prediction" have no inputs of their own, and skip this.
    per_row_masks : bool, default=False
        Divide the inputs among the members anew in each row, as the paper does. Try it with a
        ``module`` that can follow a cue from place to place. Otherwise one division for all
        rows is quicker and more accurate.
    feature_groups : array-like of int, default=None
        Each feature's group, such as its image region, in the shape of one row of X. Members
        divide whole groups among themselves, and attributions are summed per group. A feature
        marked -1, such as a question vector, is under no constraint and all members see it.
    alpha : float, default=0.001
        The strength of the L2 penalty on the weights.
    batch_size : int or "auto", default="auto"
        Rows per step. "auto" is 256.
    learning_rate_init : float or "auto", default="auto"
        Adam's rate, which falls to zero over the second half of each stage. "auto" is 0.02 for
        linear members and 0.005 for others.
    max_iter : int or "auto", default="auto"
        Optimiser steps per stage. "auto" makes 30 passes over the rows, in 300 to 2,000 steps.
    early_stopping : bool, default=False
        Hold out some training rows, and end a stage when its loss on them stops falling.
    validation_fraction : float, default=0.1
        The share of rows held out for that.
    n_iter_no_change : int, default=10
        How many checks, 25 steps apart, may pass without a gain.
    tol : float, default=1e-4
        The smallest gain that counts.
    device : str or torch.device, default="cpu"
        "cpu", "cuda", or "auto" for a GPU if there is one.
    random_state : int or RandomState, default=None
        Seeds every draw.
    verbose : bool, default=False
        Show a progress bar for each stage.

    Attributes
    ----------
    n_estimators_ : int
        The number of members.
    independence_ : str
        The kind of independence that was used.
    independence_weight_, manifold_weight_ : float
        The weights that were used; 0 if there was no soft constraint.
    baseline_ : MemberClassifier
        The same network, trained with no constraint.
    best_estimator_ : MemberClassifier
        Only after a fit with ``X_val``: what :meth:`distill` chose. It then makes the predictions.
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
    >>> ensemble.baseline_.score(data.X_test[0], data.y_test[0]) < 0.85
    True
    >>> model = ensemble.select(data.X_target[0], data.y_target[0])
    >>> model.score(data.X_test[0], data.y_test[0]) > 0.98
    True
    """

    __metadata_request__fit: ClassVar = {"X_unlabeled": True, "X_val": True, "y_val": True}
    _rules: ClassVar[dict[str, Rule]] = {
        **NETWORK_RULES,
        "n_estimators": AUTO | integer(1, MAX_MEMBERS),
        "independence": one_of("auto", "support", "cosine", "prediction"),
        "independence_weight": AUTO | number(0),
        "manifold": MANIFOLD,
        "manifold_weight": AUTO | number(0),
        "manifold_constraint": one_of("soft", "hard"),
        "fine_tune": BOOLEAN,
        "per_row_masks": BOOLEAN,
        "feature_groups": FEATURE_GROUPS,
        "learning_rate_init": AUTO | number(0, strict=True),
        "max_iter": AUTO | integer(1),
    }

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
        alpha: float = 1e-3,
        batch_size: int | str = "auto",
        learning_rate_init: float | str = "auto",
        max_iter: int | str = "auto",
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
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
        X_unlabeled: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train the baseline and the members.

        In a search, pass ``X_unlabeled``, ``X_val`` and ``y_val`` as tuples of one, such as
        ``(rows,)``, so that they are never sliced with the folds.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows. With a ``module`` they may have any shape.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row in the loss. A row of weight 0 is left out.
        X_unlabeled : array-like or sparse matrix, default=None
            Rows without labels, as varied as those expected in use.
        X_val, y_val : array-like, default=None
            Labelled rows from the target domain. If given, the fit ends with :meth:`distill`,
            and :meth:`predict` uses the result.

        Returns
        -------
        self : DiverseEnsembleClassifier
            The fitted ensemble.
        """
        X = check_inputs(self, X, reset=True, any_shape=self.module is not None, min_rows=2)
        trainer = self._prepare(X, y, sample_weight)
        X_unlabeled, validation = self._check_side_inputs(X_unlabeled, X_val, y_val)

        with trainer.seeded():
            sample = draw_sample(trainer, X_unlabeled)
            self._fit_baseline(trainer)
            self._fit_members(trainer, sample, X_unlabeled)
            self._fit_combination(trainer, sample)
            if validation is not None:
                self.best_estimator_ = self._choose(validation, trainer)
        self.history_ = trainer.history
        self.n_iter_ = trainer.steps_taken
        return self

    def _prepare(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None) -> Trainer:
        labels = check_labels(y, X.shape[0])
        weights = check_sample_weight(sample_weight, X.shape[0])
        self.classes_, codes = find_classes(labels, weights)
        self._group_names = self._group_labels = None
        if self.feature_groups is not None:
            self._group_names, self._group_labels = check_feature_groups(
                self.feature_groups, X.shape[1:]
            )
        trainer = Trainer.prepare(self, X, codes, weights, len(self.classes_))
        self._gain = trainer.statistics.gain
        self._columns = describe_columns(X, trainer.statistics)
        return trainer

    def _check_side_inputs(
        self, X_unlabeled: Any, X_val: Any, y_val: Any
    ) -> tuple[Matrix | None, Validation | None]:
        if (X_val is None) != (y_val is None):
            raise ValueError("Only one of X_val and y_val was given. Pass both, or neither.")
        if X_unlabeled is not None:
            X_unlabeled = self._check_other(X_unlabeled, "X_unlabeled")
        elif self.independence == "prediction":
            raise ValueError(
                "independence='prediction' compares the members on unlabeled rows. Pass "
                "X_unlabeled to fit, or use independence='auto'."
            )
        return X_unlabeled, None if X_val is None else self._validation(X_val, y_val)

    def _fit_baseline(self, trainer: Trainer) -> None:
        network = trainer.new_networks(1)
        trainer.run(network, unconstrained, "baseline")
        self.baseline_ = MemberClassifier._from(self, trainer.store(network), ())

    def _fit_members(self, trainer: Trainer, sample: Sample, X_unlabeled: Matrix | None) -> None:
        """Algorithm 1 of the paper."""
        given = None if self._group_labels is None else Grouping(self._group_labels)
        start = choose_start(trainer, sample, given)
        objective = build_objective(start, sample, X_unlabeled)
        start = best_of_trials(start, objective)
        trainer, networks = start.trainer, start.networks
        trainer.run(networks, objective, "diversity", start.remaining_share)
        self._masks = find_masks(start)
        if self.fine_tune and start.independence != "prediction":
            alone = [[member] for member in range(len(networks))]
            self._masks.train(trainer, networks, alone, "fine-tuning")

        self._members, self.n_estimators_ = trainer.store(networks), len(networks)
        self.independence_ = start.independence
        self.independence_weight_ = objective.independence_weight
        self.manifold_weight_ = (objective.manifold and objective.manifold.weight) or 0.0

    def _fit_combination(self, trainer: Trainer, sample: Sample) -> None:
        rows = sample.index[:: -(-len(sample.index) // _MAX_COMBINATION_ROWS)]
        X, columns = trainer.rows.X[rows], trainer.rows.columns
        self._combination = fit_combination(
            self._members.logits(X, self.device),
            self.baseline_._network.logits(X, self.device)[0],
            columns["y"][rows],
            columns["weight"][rows],
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Combine the members, or use ``best_estimator_`` if the fit chose one.

        The combination is tuned to match the baseline in domain, so it leans on the same cues.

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
        combined = np.concatenate([self._combination.probabilities(chunk) for chunk in chunks])
        if not self._combination.baseline_share:
            return combined
        return self._combination.mix(combined, self.baseline_._probabilities(X))

    def predict(self, X: Any) -> np.ndarray:
        """Give the most probable label under :meth:`predict_proba`, of shape (n_samples,)."""
        codes = self.predict_proba(X).argmax(axis=1)
        return self.classes_[codes]

    def predict_proba_members(self, X: Any) -> np.ndarray:
        """Give each member's probabilities, of shape (n_members, n_samples, n_classes)."""
        X = self._check(X)
        return to_probabilities(self._members.logits(X, self.device))

    def predict_members(self, X: Any) -> np.ndarray:
        """Give each member's labels, of shape (n_members, n_samples)."""
        codes = self._member_codes(self._check(X))
        return self.classes_[codes]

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
            The absolute gradient times the feature's typical spread, summed within each group.
            Groups come in the order of their numbers, and features marked -1 are left out.
        """
        X = self._check(X)
        chunks = scaled_gradients(self._members, X, self._gain, self.device)
        return np.concatenate([attributions(c, self._group_labels) for c in chunks], axis=1)

    def select(self, X_val: Any, y_val: ArrayLike) -> MemberClassifier:
        """Pick the most accurate of the members and the baseline, which wins a tie.

        Parameters
        ----------
        X_val : array-like or sparse matrix of shape (n_val, n_features)
            Rows from the target domain. :meth:`rows_to_label` helps to choose them.
        y_val : array-like of shape (n_val,)
            Their labels.

        Returns
        -------
        model : MemberClassifier
            A fitted classifier. The ensemble is left as it was.
        """
        check_is_fitted(self)
        return self._choose(self._validation(X_val, y_val))

    def distill(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any,
        y_val: ArrayLike,
    ) -> MemberClassifier:
        """Merge the cues of the best members into one new network, for as long as that helps.

        The result is never less accurate on the validation rows than that of :meth:`select`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.
        X_val : array-like or sparse matrix of shape (n_val, n_features)
            Rows from the target domain.
        y_val : array-like of shape (n_val,)
            Their labels.

        Returns
        -------
        model : MemberClassifier
            A fitted classifier. The ensemble is left as it was.
        """
        X, validation = self._check(X), self._validation(X_val, y_val)
        codes = encode_labels(y, self.classes_, X.shape[0])
        weights = check_sample_weight(sample_weight, X.shape[0])
        trainer = Trainer.prepare(self, X, codes, weights, len(self.classes_))
        with trainer.seeded():
            return self._choose(validation, trainer)

    def _choose(self, validation: Validation, trainer: Trainer | None = None) -> MemberClassifier:
        pool = [
            validation.assess(self._members.subset([m]), (m,)) for m in range(self.n_estimators_)
        ]
        if trainer is not None:
            pool = merge_best(pool, self._masks, trainer, validation)
        best = ranked([validation.assess(self.baseline_._network, ()), *pool])[0]
        return MemberClassifier._from(self, best.network, best.members)

    def rows_to_label(self, X_unlabeled: Any, n_rows: int = 20) -> np.ndarray:
        """Name the rows whose labels would best tell the members and the baseline apart.

        The models disagree on these rows, so a score on them suits :meth:`select` but is no
        estimate of accuracy.

        Parameters
        ----------
        X_unlabeled : array-like or sparse matrix of shape (n_unlabeled, n_features)
            Rows from the target domain.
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
        members = to_probabilities(self._members.logits(rows, self.device))
        return most_telling_rows(
            np.vstack([members, [self.baseline_._probabilities(rows)]]), n_rows
        )

    def diagnose(
        self,
        X_val: Any,
        y_val: ArrayLike,
        *,
        X_unlabeled: Any,
        tolerance: float = 0.05,
        min_disagreement: float = 0.1,
        feature_names: Sequence[str] | None = None,
    ) -> Diagnosis:
        """Count and describe the members that fit the data equally well in different ways.

        Parameters
        ----------
        X_val : array-like or sparse matrix of shape (n_val, n_features)
            Held-out rows from the *training* domain.
        y_val : array-like of shape (n_val,)
            Their labels.
        X_unlabeled : array-like or sparse matrix of shape (n_unlabeled, n_features)
            Rows from outside it.
        tolerance : float, default=0.05
            A member fits if its accuracy is within this of the best, the baseline's included.
        min_disagreement : float, default=0.1
            Two members are distinct if the share of rows on which they disagree is at least
            this much higher among the unlabeled rows than among the validation rows.
        feature_names : array-like of str, default=None
            A name for each feature, or for each of ``feature_groups``, such as a vectoriser's
            ``get_feature_names_out()``. By default a data frame's column names.

        Returns
        -------
        report : Diagnosis
            Print it for a summary. ``report.degree`` is the number of distinct members that fit.
        """
        check_is_fitted(self)
        check_parameter("tolerance", tolerance, number(0, 1))
        check_parameter("min_disagreement", min_disagreement, number(0, 1))
        names = self._input_names(feature_names)
        validation = self._validation(X_val, y_val)
        in_domain = self._member_codes(validation.X)
        outside = self._member_codes(self._check_other(X_unlabeled, "X_unlabeled"))
        scores = (in_domain == validation.y).mean(axis=1)
        baseline_score = validation.assess(self.baseline_._network, ()).accuracy
        before, after = disagreement(in_domain), disagreement(outside)
        fits = scores >= max(baseline_score, scores.max()) - tolerance
        importances, overlap = importances_and_overlap(
            scaled_gradients(self._members, validation.X, self._gain, self.device),
            self._group_labels,
        )
        rivals = largest_rival_set(fits, after - before >= min_disagreement)
        return Diagnosis(rivals, scores, baseline_score, before, after, overlap, importances, names)

    def _input_names(self, given: Sequence[str] | None) -> list[str]:
        if self._group_names is not None:
            names = [f"group {name}" for name in self._group_names]
        elif hasattr(self, "feature_names_in_"):
            names = self.feature_names_in_.tolist()
        else:
            names = [f"x{'_'.join(map(str, place))}" for place in np.ndindex(self._row_shape)]
        if given is not None and np.shape(given) != (len(names),):
            raise ValueError(
                f"feature_names has shape {np.shape(given)}. Pass a list of {len(names)} names."
            )
        return names if given is None else [str(name) for name in given]

    def _member_codes(self, X: Matrix) -> np.ndarray:
        chunks = self._members.logit_chunks(X, self.device)
        return np.hstack([to_probabilities(chunk).argmax(axis=-1) for chunk in chunks])

    def _check(self, X: Any) -> Matrix:
        check_is_fitted(self)
        return check_inputs(self, X, reset=False, any_shape=len(self._row_shape) > 1)

    def _check_other(self, rows: Any, name: str) -> Matrix:
        checked = check_other_rows(self, rows, name, any_shape=len(self._row_shape) > 1)
        warn_of_scale(checked, name, self._columns)
        return checked

    def _validation(self, X_val: Any, y_val: Any) -> Validation:
        rows = self._check_other(X_val, "X_val")
        codes = encode_labels(unwrap(y_val), self.classes_, rows.shape[0], "y_val")
        return Validation(rows, codes, self.device)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = self.module is not None
        return tags
