"""What jobs share: data, models, and a fit in each framework. Jobs are sized for the simulator's 10 TFLOPS."""

import io

import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn

DEVICE = "cuda"


class Thumbnails:
    """Next to nothing to load: `resnet` scales them up on the GPU."""

    def __init__(self, size):
        self.size, self.image = size, torch.rand(3, 16, 16)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.image, index % 10


def jpeg(width, height):
    """The bytes of a photograph."""
    file = io.BytesIO()
    Image.fromarray(load_sample_image("china.jpg")).resize((width, height)).save(file, "JPEG")
    return file.getvalue()


def resnet(depth=18, side=224, classes=10):
    """ResNet-18 takes about 40 ms for 32 images with a side of 224."""
    return nn.Sequential(nn.Upsample(side), torchvision.models.get_model(f"resnet{depth}", num_classes=classes))


def convnet_1d(channels, width, layers):
    inputs = [channels] + [width] * (layers - 1)
    blocks = [nn.Sequential(nn.Conv1d(size, width, 5, padding=2), nn.ReLU()) for size in inputs]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10))


def mlp(inputs, width):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


class TextModel(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 10)
        self.body = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, tokens, padding=None):
        return self.head(self.body(self.embed(tokens), src_key_padding_mask=padding).mean(1))


def plain_fit(net, loader, epochs, loss_of=F.cross_entropy, after_step=None):
    """`after_step` is given the step's number, the model's output and the targets."""
    optimizer = torch.optim.SGD(net.to(DEVICE).parameters(), 0.01)

    def fit(diag):
        with diag:
            for _ in range(epochs):
                for step, (x, y) in enumerate(diag.track(loader, model=net)):
                    x, y = x.to(DEVICE), y.to(DEVICE)
                    output = net(x)
                    loss = loss_of(output, y)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    if after_step:
                        after_step(step, output, y)

    return fit


def lightning_fit(net, loader, epochs, valid=None, callbacks=(), optimizer=torch.optim.SGD, **settings):
    """A batch holds the model's arguments and then the targets. `settings` are the trainer's."""
    from lightning.pytorch import LightningModule, Trainer

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return F.cross_entropy(self.net(*batch[:-1]), batch[-1])

        def validation_step(self, batch):
            self.log("valid_loss", self.training_step(batch))

        def configure_optimizers(self):
            return optimizer(self.parameters(), 0.01)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    settings = {"max_epochs": epochs, "devices": 1, "num_sanity_val_steps": 0, **quiet, **settings}
    return lambda diag: Trainer(callbacks=[diag, *callbacks], **settings).fit(Classifier(), loader, valid)


def fastai_fit(setup, net, dataset, epochs, batch_size, num_workers=0, callbacks=()):
    from fastai.basics import SGD, DataLoader, DataLoaders, Learner

    size, workers = setup.change.get("batch_size", batch_size), setup.change.get("num_workers", num_workers)
    train = DataLoader(dataset, bs=size, num_workers=workers, pin_memory=setup.change.get("pin_memory", False))
    loaders = DataLoaders(train, DataLoader(dataset, bs=size, n=size), device=torch.device(DEVICE))
    learn = Learner(loaders, net.to(DEVICE), loss_func=nn.CrossEntropyLoss(), opt_func=SGD, cbs=list(callbacks))
    return lambda diag: learn.fit(epochs, cbs=diag)
