"""inClust in plain PyTorch: the baseline for the speed of its step."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_baseline import DEVICE

from mmidax.inclust.objective import Context, Objective
from mmidax.inclust.settings import Settings


class InClust(nn.Module):
    """Called on a batch, it gives the same loss as `mmidax.inclust.objective.loss`."""

    def __init__(self, objective: Objective, context: Context) -> None:
        super().__init__()
        vae, self.objective, self.context = objective.vae, objective, context
        down = [width for width in (vae.n_features, vae.hidden, vae.narrow) if width]
        self.encoder = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(down))
        self.mean, self.log_variance = (nn.Linear(down[-1], vae.latent) for _ in range(2))
        self.classifier = nn.Linear(vae.latent, vae.n_clusters)
        self.decoder = nn.Linear(vae.latent, vae.hidden)
        self.output = nn.Linear(vae.hidden, vae.n_features)
        self.centres = nn.Parameter(0.2 * torch.randn(vae.n_clusters, vae.latent))
        self.removed = nn.Parameter(torch.zeros(vae.n_covariates, vae.latent))
        for name in ("centre", "spread"):
            self.register_buffer(name, torch.tensor(getattr(context.normaliser, name)))

    def forward(self, cells: Tensor, covariates: Tensor, labels: Tensor) -> Tensor:
        vae, w, h = self.objective.vae, self.context.weights, cells
        if self.context.depth is not None:
            h = (torch.log1p(self.context.depth * torch.expm1(cells)) - self.centre) / self.spread
        h = F.dropout(h, self.objective.input_dropout)
        for dense in self.encoder:
            h = F.relu(dense(h))
        mean, log_variance = self.mean(h), self.log_variance(h).clamp(-15, 10)
        unified = mean - vae.gain * covariates @ self.removed
        log_y = F.log_softmax(self.classifier(unified), -1)
        z = mean + torch.exp(0.5 * log_variance) * torch.randn_like(mean)
        output = self.output(F.leaky_relu(self.decoder(z), vae.leak))
        if self.objective.output == "softplus":
            at_mean = torch.log(torch.expm1(self.centre + 1e-3))
            decoded = F.softplus(output * self.spread + at_mean)
            error = (((decoded - cells) / self.spread) ** 2).sum()
        else:
            error = F.mse_loss(F.relu(output), cells, reduction="sum")
        squares = ((unified[:, None] - vae.gain * self.centres) ** 2).sum(-1)
        kl = (log_y.exp() * squares).sum() + (log_variance.exp() - log_variance - 1).sum()
        labelled = F.nll_loss(log_y, labels, ignore_index=-1, reduction="sum")
        return (0.5 * (w.reconstruction * error + w.kl * kl) + w.labels * labelled) / len(cells)


class TorchStep:
    """Trains on batches drawn from the sample on the device, with PyTorch's fused Adam."""

    def __init__(
        self, settings: Settings, objective: Objective, context: Context, sample: tuple
    ) -> None:
        torch.manual_seed(0)
        self.loss, self.batch = InClust(objective, context).to(DEVICE), settings.training.batch_size
        rate = settings.training.learning_rate
        self.optimiser = torch.optim.Adam(self.loss.parameters(), rate, fused=True)
        values, covariates, _, labels = sample
        self.sample = [torch.from_numpy(x).to(DEVICE) for x in (values, covariates, labels)]

    def __call__(self, n_steps: int) -> None:
        for _ in range(n_steps):
            rows = torch.randint(len(self.sample[0]), (self.batch,), device=DEVICE)
            loss = self.loss(*(x.index_select(0, rows) for x in self.sample))
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        if not loss.isfinite():  # This also waits for the device.
            raise FloatingPointError("The PyTorch baseline's loss is not finite.")
