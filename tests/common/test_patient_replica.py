import numpy as np
import pytest
import torch

from ef21.common.algorithm.replica import Change, PatientReplica, Replica
from ef21.common.layout import Layout
from ef21.common.payload import Dense, Values
from ef21.common.settings.job import StepSettings


@pytest.mark.parametrize("rule", ["sgd", "nesterov", "normalized", "adam", "adamw"])
def test_it_moves_late_but_no_reader_can_tell(rule):
    rng, layout, x = np.random.default_rng(0), Layout.of_shapes([(50,)]), torch.zeros(50)
    settings = StepSettings(rule=rule)
    patient, prompt = PatientReplica(layout, settings, x), Replica(layout, settings, x.clone())
    for number in range(1, 20):
        change = Change(((0.5, (Dense(0, Values(rng.standard_normal(50, np.float32))),)),))
        for replica in (patient, prompt):
            replica.advance(change, replica.plan(change, number, [0.1], [0.01], 0.1))
        assert not torch.equal(x, prompt.x)
        if rng.random() < 0.5:
            assert torch.equal(patient.x, prompt.x)
    for name, vector in patient.vectors().items():
        assert torch.equal(vector, prompt.vectors()[name])
