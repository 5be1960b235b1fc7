import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook


@pytest.fixture
def steps():
    """The optimiser and its rate at each step that is taken during the test."""
    taken = []
    hook = register_optimizer_step_pre_hook(
        lambda optimizer, *_: taken.append((optimizer, optimizer.param_groups[0]["lr"]))
    )
    yield taken
    hook.remove()
