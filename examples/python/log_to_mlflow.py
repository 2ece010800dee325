"""Trains a spec, with its figures and its result in MLflow: python log_to_mlflow.py job.ron"""

import sys

import ftc
import mlflow


def log(event: ftc.Event) -> None:
    if isinstance(event, ftc.Step | ftc.Evaluation):
        mlflow.log_metrics(event.metrics(), step=event.step)


plan = ftc.Spec.load(sys.argv[1]).compile()
with mlflow.start_run():
    mlflow.log_params(vars(plan.figures()))
    outcome = plan.train(on_event=log)
    if outcome.export:
        mlflow.log_artifact(str(outcome.export))
