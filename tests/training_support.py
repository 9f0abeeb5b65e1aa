"""Training one network directly, and a plain loop to compare it with."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import planned
from torch import nn

from hatchrun.models.inspection import inspect_model
from hatchrun.train.initial import starting_model
from hatchrun.train.job import Execution, Job, JobRequest
from hatchrun.train.parallel import device_worker, scheduler
from hatchrun.train.plan_jobs import jobs_of
from hatchrun.train.store import MemoryStore
from hatchrun.train.trainer import Trainer

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
LARGE = inspect_model(torch.nn.Linear(512, 512), torch.zeros(1, 512))  # enough for oneDNN
PLAIN = Execution(threads=1, bf16=False, compiled=False, pad_to=1, pad_all=False, products=False)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def first_job(*arguments, **changes):
    run = planned("method=vanilla", *arguments)
    return Job(replace(run.plan.members[0], **changes), run.task.problem, "test")


def learn(job, execution, device=CPU):
    with device_worker.restoring_process_state():
        trainer = Trainer(JobRequest(job, execution, {}, None), device)
        while not trainer.finished:
            trainer.advance()
    return trainer


def trained(run, devices=(CPU,), **options):
    store = MemoryStore()
    jobs = jobs_of(run.plan, run.task.problem, store)
    assert scheduler.train(jobs, store, list(devices), **options) == {}
    return store


def textbook_losses(job):
    """torch.optim's SGD and step schedule on the same batches, with nothing done for speed."""
    network, training = job.network, job.training
    model = starting_model(job.problem, network, None)
    sgd = torch.optim.SGD(model.parameters(), training.lr, momentum=0.9, weight_decay=5e-4)
    drops = [int(np.ceil(share * job.steps)) for share in (0.45, 0.675, 0.9)]
    schedule = torch.optim.lr_scheduler.MultiStepLR(sgd, drops)
    for epoch in range(int(training.epochs)):
        order = np.random.default_rng(network.stream("order", epoch)).permutation(1295)
        order, losses = torch.tensor(np.resize(order, job.epoch_steps * job.batch_size)), []
        for x, y in job.problem.train.batches(order, job.batch_size):
            sgd.zero_grad()
            losses.append(nn.functional.cross_entropy(model(x.contiguous()), y))
            losses[-1].backward()
            sgd.step()
            schedule.step()
        yield torch.stack(losses).mean().item()
