"""A training script that knows nothing of us, for `gpudiag run`. Its loader waits, as if for a network."""

import time

import torch
import torchvision


class RemoteImages:
    def __len__(self):
        return 1280

    def __getitem__(self, index):
        time.sleep(0.003)
        return torch.zeros(3, 64, 64), index % 10


net = torchvision.models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for x, y in torch.utils.data.DataLoader(RemoteImages(), batch_size=32):
    torch.nn.functional.cross_entropy(net(x.cuda()), y.cuda()).backward()
    optimizer.step()
    optimizer.zero_grad()
