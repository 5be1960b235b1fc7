"""
Fine-tuning a pretrained text encoder
=====================================

A sentence encoder learns the sentiment of Amazon reviews from three kinds of product, and is tested
on a fourth. The batch size, the learning rate and the number of steps are all left to the
estimator, which sets them from the size of the module.

The manual does not run this example. It needs ``pip install transformers``, a download of 90 MB,
and the reviews of Blitzer, Dredze and Pereira in :ref:`the data folder <data-folder>`. Its result
and its cost are in :doc:`/benchmarks/torch`.
"""

# %%
# A tokenizer gives a mapping of arrays. Its entries reach ``forward`` as keyword arguments, and
# the logits are read from the mapping that comes back.

import os
from pathlib import Path

import pandas as pd
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from skunderspec import CLOvEClassifier

NAME = "sentence-transformers/all-MiniLM-L6-v2"
folder = Path(os.environ.get("SKUNDERSPEC_DATA", "data"))
reviews = pd.read_csv(folder / "environments" / "amazon_sentiment.csv.gz")
known, new = reviews[reviews.group != "dvd"], reviews[reviews.group == "dvd"]

tokenizer = AutoTokenizer.from_pretrained(NAME)
X, X_new = (
    tokenizer(part.text.tolist(), padding=True, truncation=True, max_length=64, return_tensors="np")
    for part in (known, new)
)

# %%
# Passing a function, instead of the module itself, lets ``random_state`` seed the new last layer.
# On a GPU, add ``mixed_precision=True``.


def encoder():
    return AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)


model = CLOvEClassifier(module=encoder, device="auto", random_state=0, verbose=True)
model.fit(X, known.y, groups=known.group)

# %%
# If the three kinds of product expose no shortcut, the penalty stays off and this is ordinary
# fine-tuning.

accuracy = model.score(X_new, new.y)
print(f"Shortcut found: {model.shortcut_found_}. Accuracy on DVDs: {accuracy:.3f}")
