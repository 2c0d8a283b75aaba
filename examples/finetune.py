"""Fine-tunes a pretrained ResNet on a directory of photos. It needs `pip install timm`."""

import argparse

import timm
import torch

import fastcnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument(
    "--model", default="resnet18.a1_in1k", help="timm downloads it from Hugging Face"
)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--save", default="finetuned.safetensors")
arguments = parser.parse_args()

photos = fastcnn.data.folder(arguments.directory, size=arguments.size)
resnet = timm.create_model(arguments.model, pretrained=True, num_classes=len(photos.classes))
statistics = resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"]
net = fastcnn.CNN(resnet, normalize=statistics, seed=0)

# The new head has ten times the learning rate of the pretrained layers.
head = set(resnet.get_classifier().parameters())
groups = [
    {"params": [parameter for parameter in resnet.parameters() if parameter not in head]},
    {"params": resnet.get_classifier().parameters(), "lr": 3e-3},
]
optimizer = torch.optim.AdamW(groups, lr=3e-4)
net.fit(
    photos,
    epochs=arguments.epochs,
    batch_size=32,
    optimizer=optimizer,
    scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs),
    validation=0.2,
    augment=fastcnn.data.Augment(flip=True, shift=0.1, zoom=0.1),
)
net.save(arguments.save)

# A module's code is not saved, so `load` takes one of the same architecture.
untrained_module = timm.create_model(arguments.model, num_classes=len(photos.classes))
print(fastcnn.load(arguments.save, untrained_module).predict(photos.paths[:3]))
