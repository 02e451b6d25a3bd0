"""Train on a folder of photos, then sample and evaluate: python train_on_photos.py photos/ runs/photos [MINUTES]

Ctrl-C saves and stops, and the same command resumes. Subfolders become classes.
"""

import sys

import lapgan_fast as lf

photos, run = sys.argv[1:3]
minutes = float(sys.argv[3]) if len(sys.argv) > 3 else 10
cascade = lf.train(photos, out=run, minutes=minutes)

images = cascade.sample(16, seed=0)
print(f"Drew {list(images.shape)}; {run}/samples.png has a row for each class")

# The mean Parzen log-likelihood of held-out photos, where higher is better. The first row is the run, and the others
# are controls made of real photos. This score favours blur, so read the run's figure beside theirs.
evaluation = lf.evaluate(run, samples=2000)
for row in evaluation.scores["rows"]:
    print(f"{row['name']}: {row['flat']['mean']:.0f} nats")
