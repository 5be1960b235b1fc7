"""
CLOvE in a training loop of your own
====================================

The penalties of :mod:`skunderspec.losses` are torch modules. Add one to your loss, and draw the
batches so that every environment is in each.

Here the first feature agrees with the label for 75% of the rows everywhere. The second agrees more
often in the two training environments, and is reversed in the test environment.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from skunderspec.datasets import make_two_bit
from skunderspec.losses import CLOvELoss, EnvironmentBatchSampler

BATCH_SIZE, N_STEPS = 2048, 300
data = make_two_bit(random_state=0)
X, X_test = (torch.tensor(rows, dtype=torch.float32) for rows in (data.X, data.X_test))
dataset = TensorDataset(X, torch.tensor(data.y), torch.tensor(data.groups))

# %%
# The first half of the steps asks only that the environments agree, and the second that they are
# calibrated too. ``unbiased=True`` keeps a batch's sampling noise out of the penalty. The weight
# is a tenth of the batch size, as in :class:`~skunderspec.CLOvEClassifier`.


def train(weight):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)  # a constant leans on neither feature
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    sampler = EnvironmentBatchSampler(data.groups, BATCH_SIZE, n_batches=N_STEPS, random_state=0)
    agreement, calibration = CLOvELoss(shared_weight=0, unbiased=True), CLOvELoss(unbiased=True)
    path = []
    for step, (x, y, groups) in enumerate(DataLoader(dataset, batch_sampler=sampler)):
        logits = model(x)[:, 0]
        penalty = agreement if step < N_STEPS / 2 else calibration
        loss = nn.functional.binary_cross_entropy_with_logits(logits, y.float())
        optimizer.zero_grad()
        (loss + weight * penalty(logits, y, groups)).backward()
        optimizer.step()
        path.append(model.weight[0].tolist())
    return model, path


figure, axes = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
for ax, (name, weight) in zip(
    axes, {"No penalty": 0, "CLOvE": BATCH_SIZE / 10}.items(), strict=True
):
    model, path = train(weight)
    accuracy = ((model(X_test)[:, 0] > 0).numpy() == data.y_test).mean()
    print(f"{name}: accuracy {accuracy:.2f} in the test environment")
    ax.plot(path, label=["stable feature", "shortcut"])
    ax.set(title=name, xlabel="Step")
axes[0].set_ylabel("Weight")
axes[0].legend(frameon=False)
plt.show()
