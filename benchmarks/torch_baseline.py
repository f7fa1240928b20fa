"""MMIDAS as published, in plain PyTorch: the baseline for the step's speed."""

from itertools import combinations, pairwise

import numpy as np
import torch
from step_workload import MILLION, Workload
from torch import Tensor, nn
from torch.nn import functional as F

EPSILON = 1e-8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cuda.matmul.allow_tf32 = True  # As JAX does by default.


def gumbel_like(x: Tensor) -> Tensor:
    return -torch.log(-torch.log(torch.rand_like(x).clamp_min(1e-20)))


def zinb_log_prob(x: Tensor, log_factorial: Tensor, r: Tensor, p: Tensor, pi: Tensor) -> Tensor:
    """Eq. 11, with `p` and `pi` as log-odds."""
    log_p = F.logsigmoid(p)
    log_zero = r * log_p
    positive = torch.lgamma(x + r) - torch.lgamma(r) - log_factorial + log_zero + x * (log_p - p)
    return torch.where(x > 0, positive, torch.logaddexp(log_zero, pi)) - F.softplus(pi)


class Arm(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        a = self.architecture = workload.modality.architecture
        genes, n_outputs = workload.modality.n_features, workload.modality.likelihood.n_outputs
        down = [genes] + [a.hidden] * a.encoder_layers + [a.embedding]
        up = [a.categories + a.state, a.embedding] + [a.hidden] * a.decoder_layers
        self.encoder = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(down))
        self.norms = nn.ModuleList(
            nn.BatchNorm1d(n, a.norm_epsilon, a.norm_momentum, affine=False) for n in down[1:]
        )
        self.category = nn.Linear(a.embedding, a.categories)
        self.state_mean = nn.Linear(a.embedding + a.categories, a.state)
        self.state_variance = nn.Linear(a.embedding + a.categories, a.state)
        self.decoder = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(up))
        self.outputs = nn.ModuleList(nn.Linear(a.hidden, genes) for _ in range(n_outputs))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The category posterior, the mean KL divergence of the state, and the linear outputs."""
        a = self.architecture
        z = F.dropout(x, a.input_dropout)
        for dense, norm in zip(self.encoder, self.norms, strict=True):
            z = norm(F.relu(dense(z)))
        q = F.softmax(F.softmax(self.category(z).float(), -1) / a.tau, -1)
        c = F.softmax((torch.log(q + EPSILON) + gumbel_like(q)) / a.temperature, -1)
        both = torch.cat([z, c], -1)
        mean, log_variance = self.state_mean(both), F.logsigmoid(self.state_variance(both))
        state = mean + torch.exp(0.5 * log_variance) * torch.randn_like(mean)
        h = torch.cat([c, F.dropout(state, a.state_dropout)], -1)
        for dense in self.decoder:
            h = F.relu(dense(h))
        kl = 0.5 * (mean**2 + log_variance.exp() - log_variance - 1).sum(-1).mean()
        return q, kl, [output(h).float() for output in self.outputs]


class Mmidas(nn.Module):
    """Called on a batch, it gives the loss of Eq. 19."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.weights, self.on_counts = workload.loss, workload.on_counts
        self.arms = nn.ModuleList(Arm(workload) for _ in range(workload.modality.n_arms))

    def forward(self, cells: Tensor) -> Tensor:
        w, x = self.weights, cells
        if self.on_counts:
            x = torch.log1p(cells * (MILLION / cells.sum(-1, keepdim=True).clamp_min(1)))
            log_factorial = torch.lgamma(cells + 1)
        own, scaled, entropies = [], [], []
        for arm in self.arms:
            q, kl, (first, *others) = arm(x)
            if self.on_counts:
                error = -zinb_log_prob(cells, log_factorial, F.relu(first) + 1e-6, *others).sum()
            else:
                error = 0.5 * F.mse_loss(F.relu(first), x, reduction="sum")
            own.append(w.reconstruction * error / len(x) + w.kl * kl)
            log_q = torch.log(q + EPSILON)
            scaled.append(log_q / torch.sqrt(q.var(0) + w.variance_floor))
            entropies.append(-(q * log_q).sum(-1).mean())
        total = max(len(own) - 1, 1) * torch.stack(own).sum()
        for a, b in combinations(range(len(own)), 2):
            distance = ((scaled[a] - scaled[b]) ** 2).sum(-1).mean()
            total = total + w.distance * distance - w.entropy * (entropies[a] + entropies[b])
        return total


class TorchStep:
    """Trains on batches drawn from `cells` on the device, with PyTorch's fused Adam."""

    def __init__(self, workload: Workload, cells: np.ndarray, compiled: bool) -> None:
        torch.manual_seed(0)

        model = Mmidas(workload).to(DEVICE)
        self.optimiser = torch.optim.Adam(model.parameters(), workload.learning_rate, fused=True)
        self.loss = torch.compile(model) if compiled else model
        self.cells, self.batch = torch.from_numpy(cells).to(DEVICE), workload.batch
        self.rounded = workload.modality.architecture.dtype == "bfloat16"

    def __call__(self, n_steps: int) -> None:
        for _ in range(n_steps):
            rows = torch.randint(len(self.cells), (self.batch,), device=DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.rounded):
                loss = self.loss(self.cells.index_select(0, rows))
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        if not loss.isfinite():  # This also waits for the device.
            raise FloatingPointError("The PyTorch baseline's loss is not finite.")
