"""Why a fitted model does badly at a site, and one document on whether to use it at the next."""

from skunderspec.inspection._audit import audit
from skunderspec.inspection._explain import EnvironmentExplanation, explain_environments
from skunderspec.inspection._result import Audit

__all__ = ["Audit", "EnvironmentExplanation", "audit", "explain_environments"]
