"""Trains a spec, with its figures in Weights & Biases: python log_to_wandb.py job.ron"""

import sys

import ftc
import wandb

plan = ftc.Spec.load(sys.argv[1]).compile()
with wandb.init(project="ftc", config=vars(plan.figures())) as run:

    def log(event: ftc.Event) -> None:
        if isinstance(event, ftc.Step | ftc.Evaluation):
            run.log(event.metrics(), step=event.step)

    plan.train(on_event=log)
