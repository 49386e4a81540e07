"""The methods with their own step, against their papers' algorithms written slowly in plain PyTorch."""

from copy import deepcopy
from itertools import combinations, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import nn

from fastdg.methods.baselines import l2a_ot
from fastdg.methods.baselines.generators import Perturbation, Translator
from fastdg.methods.baselines.jigen import distant_orders, jigsaw
from fastdg.runtime.randomness import Purpose, generator
from tests.support.runs import make_batch, make_trainer
from tests.support.weights import relative_error

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LR, DECAY, SOURCES = 0.02, 1e-3, range(3)
CE = F.cross_entropy


def sgd(*parts):
    parameters = [p for part in parts for p in (part.parameters() if isinstance(part, nn.Module) else [part])]
    return torch.optim.SGD(parameters, LR, momentum=0.9, weight_decay=DECAY)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def features(model, x):
    return model.head.prepare(model.features(x))


def linear(model, z):
    return F.linear(z, model.head.weight, model.head.bias)


def assert_follows(keys, algorithm, steps=3, tolerance=2e-3):
    """`algorithm` gets copies of the model and the objective, and gives a function that takes a step on them."""
    usual = f"data.image_size=16 augment.jitter=0 optim.name=sgd optim.lr={LR} optim.weight_decay={DECAY}"
    config, trainer = make_trainer(CPU, f"{usual} {keys}")
    learner = trainer.learners["label"]
    ours = nn.ModuleDict({"model": learner.model, **dict(learner.objective.named_children())})
    ours["loose"] = nn.ParameterList(learner.objective.parameters(recurse=False))
    start, (model, objective, theirs) = deepcopy(ours), deepcopy((learner.model, learner.objective, ours))
    take_step = algorithm(model, objective)
    for number in range(1, steps + 1):
        batch = make_batch(number, 16, CPU)
        rng = generator(config.training_seed, number, Purpose.OBJECTIVE)
        take_step(number, trainer.views(batch)[0] / 255, batch.labels, batch.domains, rng)
        trainer.train_step(batch)
    for name in ours:
        moves = [
            [after - before for after, before in zip(each[name].parameters(), start[name].parameters(), strict=True)]
            for each in (ours, theirs)
        ]
        if any(move.any() for move in moves[1]):
            assert relative_error(*moves) < tolerance, name
        else:
            assert name in ("loose", "random_head") and not any(move.any() for move in moves[0]), name


@pytest.mark.parametrize("gamma", [0, 2])
def test_ddaig(gamma):
    """With σ = 0, SFA's term is γ times the class loss, on both views. The generator and D must not get it."""

    def algorithm(f, own):
        g, d_net = own.generator, own.domain_classifier
        for_g, for_f, for_d = sgd(g), sgd(f), sgd(d_net)

        def step(number, x, y, d, rng):
            descend(for_g, CE(f(x + 0.3 * g(x)), y) - CE(d_net(x + 0.3 * g(x)), d))
            loss = CE(f(x), y)
            if number > 1:
                loss = 0.75 * loss + 0.25 * CE(f((x + 0.3 * g(x)).detach()), y)
            descend(for_f, (1 + gamma) * loss)
            descend(for_d, CE(d_net(x), d))

        return step

    sfa = f"sfa.enabled=true sfa.warmup=0 sfa.sigma=0 sfa.gamma={gamma}" if gamma else ""
    assert_follows(f"method=ddaig ddaig.width=4 ddaig.warmup=1 ddaig.alpha=0.25 {sfa}", algorithm)


def test_the_generators_have_their_papers_shapes():
    n = 8
    perturbation = Perturbation(n)
    assert sum(p.numel() for p in perturbation.parameters()) == 27 * n + 6 * 9 * n * n + 2 * n * n + 3 * n + 3
    images = torch.rand(2, 3, 18, 15)
    assert perturbation(images).shape == images.shape and perturbation(images).abs().max() < 1
    translator = Translator(n, codes=2)
    first, second = (translator(images, torch.eye(2)[[code, code]]) for code in (0, 1))
    assert first.shape == images.shape and first.min() >= 0 and first.max() <= 1
    assert (first - second).abs().mean() > 0.01


def test_crossgrad():
    def algorithm(f, own):
        d_net = own.domain_classifier
        for_f, for_d = sgd(f), sgd(d_net)

        def step(number, x, y, d, rng):
            moved = []
            for network, labels in ((d_net, d), (f, y)):
                leaf = x.clone().requires_grad_()
                CE(network(leaf), labels).backward()
                moved.append(x + 50 * leaf.grad.clamp(-0.1, 0.1))
            descend(for_f, 0.3 * CE(f(x), y) + 0.7 * CE(f(moved[0]), y))
            descend(for_d, 0.3 * CE(d_net(x), d) + 0.7 * CE(d_net(moved[1]), d))

        return step

    assert_follows("method=crossgrad crossgrad.eps=50 crossgrad.alpha=0.7", algorithm)


def slow_puzzles(x, orders, rng):
    """At 16 px the tiles have 5, and the last row and column stay."""
    puzzles = np.where(rng.random(len(x)) < 0.3, 0, rng.integers(31, size=len(x)))
    is_gray, made = rng.random((len(x), 9)) < 0.1, x.clone()
    for image, place in product(range(len(x)), range(9)):
        source = orders[puzzles[image]][place]
        tile = x[image, :, source // 3 * 5 :, source % 3 * 5 :][:, :5, :5]
        if is_gray[image, source]:
            tile = 0.299 * tile[0] + 0.587 * tile[1] + 0.114 * tile[2]
        made[image, :, place // 3 * 5 :, place % 3 * 5 :][:, :5, :5] = tile
    return made, torch.from_numpy(puzzles)


@pytest.mark.parametrize("classify", ["all", "ordered"])
def test_jigen(classify):
    def algorithm(f, own):
        optimizer = sgd(f, own.puzzle_head)

        def step(number, x, y, d, rng):
            images, p = slow_puzzles(x, own.orders, rng)
            z, kept = features(f, images), p == 0 if classify == "ordered" else p >= 0
            descend(optimizer, CE(linear(f, z)[kept], y[kept]) + 0.7 * CE(own.puzzle_head(z), p))

        return step

    assert_follows(f"method=jigen jigen.ordered=0.3 jigen.classify={classify}", algorithm)


def test_jigens_orders_are_far_apart_and_its_puzzle_is_central():
    orders = distant_orders(30)
    assert orders[0].tolist() == list(range(9)) and (np.sort(orders) == np.arange(9)).all() and len(orders) == 31
    assert min((a != b).sum() for a, b in combinations(orders, 2)) >= 7
    image = torch.rand(1, 3, 224, 11)
    puzzle = jigsaw(image, torch.from_numpy(orders[1:2]), torch.zeros(1, 9, dtype=torch.bool))
    changed = (puzzle != image).all(dim=1)[0]
    assert changed[1:223, 1:10].all() and changed.sum() == 222 * 9


def test_eisnet():
    def algorithm(f, own):
        optimizer, queue = sgd(f, own.puzzle_head, own.embedding), []

        def step(number, x, y, d, rng):
            images, p = slow_puzzles(x, own.orders, rng)
            z = features(f, images)
            q, k = F.normalize(own.embedding(z)), F.normalize(own.key_encoder(x))
            queue[:] = [*queue, *zip(k, y, strict=True)][-20:]
            total, triplets = 0, 0
            for i, j in ((i, j) for i, j in combinations(range(len(x)), 2) if y[i] == y[j]):
                delta = (q[i] - k[j]).square().sum()
                to_keys = [(q[i] - key).square().sum() for key, label in queue if label != y[i]]
                if hard := [delta - distance + 0.5 for distance in to_keys if delta < distance < delta + 0.5]:
                    total, triplets = total + min(4, len(hard)) * sum(hard) / len(hard), triplets + min(4, len(hard))
            assert triplets > 8
            descend(optimizer, CE(linear(f, z), y) + 0.7 * CE(own.puzzle_head(z), p) + 5 * total / triplets)
            students = [*f.backbone.parameters(), *own.embedding.parameters()]
            for average, student in zip(own.key_encoder.parameters(), students, strict=True):
                average.data = 0.6 * average.data + 0.4 * student.data

        return step

    keys = "eisnet.ordered=0.3 eisnet.queue=20 eisnet.negatives=4 eisnet.margin=0.5 eisnet.decay=0.6 eisnet.triplet=5"
    assert_follows(f"method=eisnet {keys}", algorithm)


def add_gradients(receiver, giver, weight):
    for ours, theirs in zip(receiver, giver, strict=True):
        ours.grad = weight * theirs.grad + (0 if ours.grad is None else ours.grad)


@pytest.mark.parametrize("disentangle", ["code", "paper"])
def test_mdsdi(disentangle):
    def phi(model):
        return [*model.backbone.second.parameters(), *model.head.parameters()]

    def algorithm(f, own):
        for_all, for_phi = sgd(f, own.discriminator, own.domain_head), sgd(*phi(f))

        def step(number, x, y, d, rng):
            u, v = f.backbone.first(f.normalize(x)), f.backbone.second(f.normalize(x))
            reversed_u = u.clone()
            reversed_u.register_hook(torch.neg)
            outer = (u - u.mean(dim=0))[:, :, None] * (v - v.mean(dim=0))[:, None, :]
            loss = outer.square().mean() if disentangle == "code" else outer.mean(dim=0).square().sum().sqrt()
            loss = loss + CE(own.discriminator(reversed_u), d) + CE(own.domain_head(v), d)
            descend(for_all, loss + CE(linear(f, torch.cat([u, v], dim=1)), y))
            for_phi.zero_grad()
            for j in SOURCES:
                inner = deepcopy(f)
                descend(sgd(*phi(inner)), CE(inner(x[d != j]), y[d != j]))
                CE(inner(x[d == j]), y[d == j]).backward()  # which adds g′ to g
                add_gradients(phi(f), phi(inner), 1 / 3)
            for_phi.step()

        return step

    assert_follows(f"method=mdsdi model.feature_scale=null mdsdi.disentangle={disentangle}", algorithm)


def test_mdsdis_penalties_by_hand():
    u, v = torch.tensor([[1.0, 2], [-1, -2]]), torch.tensor([[3.0, 0], [-3, 0]])
    for kind, expected in (("code", (9 + 36) / 4), ("paper", (9 + 36) ** 0.5)):
        _, trainer = make_trainer(CPU, f"method=mdsdi mdsdi.disentangle={kind}")
        assert trainer.learners["label"].objective.disentangle_loss(u, v).item() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_mldg(kind):
    def new_optimizer(model):
        return sgd(model) if kind == "sgd" else torch.optim.Adam(model.parameters(), 1e-3, weight_decay=DECAY)

    def algorithm(f, own):
        optimizer = new_optimizer(f)

        def step(number, x, y, d, rng):
            ring = rng.permutation(3)
            optimizer.zero_grad()
            for place in SOURCES:
                i, j, inner = ring[place], ring[(place + 1) % 3], deepcopy(f)
                descend(new_optimizer(inner), CE(inner(x[d == i]), y[d == i]))
                (2 * CE(inner(x[d == j]), y[d == j])).backward()
                add_gradients(f.parameters(), inner.parameters(), 1 / 3)
            optimizer.step()

        return step

    adam = "optim.name=adam optim.lr=1e-3" if kind == "adam" else ""
    assert_follows(f"method=mldg mldg.beta=2 {adam}", algorithm, steps=2, tolerance=2e-2 if adam else 2e-3)


@pytest.mark.parametrize(("turns", "classifiers_steps"), [(1, [1, 3]), (2, [2])])
def test_cdann(turns, classifiers_steps):
    def algorithm(f, own):
        for_f, for_m = sgd(f), sgd(own.discriminator, own.class_embedding)
        for_m.param_groups[0] |= {"lr": 0.05, "weight_decay": 0}

        def step(number, x, y, d, rng):
            z, loss_d = features(f, x), 0
            for n in range(len(x)):
                given = z[n] + own.class_embedding[y[n]]
                loss = CE(own.discriminator(given), d[n])
                slope = torch.autograd.grad(loss, given, create_graph=True)[0]
                loss_d = loss_d + loss / ((y.max() + 1) * (y == y[n]).sum()) + 30 * slope.square().sum() / len(x)
            if number in classifiers_steps:
                descend(for_f, CE(linear(f, z), y) - 3 * loss_d)
            else:
                descend(for_m, loss_d)

        return step

    keys = f"cdann.lam=3 cdann.penalty=30 cdann.lr=0.05 cdann.weight_decay=0 cdann.discriminator_steps={turns}"
    assert_follows(f"method=cdann {keys}", algorithm, steps=4)


def test_epi_fcr():
    def algorithm(f, own):
        for_f, for_each = sgd(f), [sgd(network) for network in own.specialists]

        def step(number, x, y, d, rng):
            for s, network in enumerate(own.specialists):
                descend(for_each[s], CE(network(x[d == s]), y[d == s]))
            loss = sum(CE(f(x[d == s]), y[d == s]) for s in SOURCES)
            if number > 1:
                i, j = rng.choice(3, size=2, replace=False)
                loss = loss + 0.1 * sum(CE(own.random_head(features(f, x[d == s])), y[d == s]) for s in SOURCES)
                loss = loss + 2 * CE(linear(own.specialists[j], features(f, x[d == i])), y[d == i])
                loss = loss + 0.05 * CE(linear(f, features(own.specialists[j], x[d == i])), y[d == i])
            descend(for_f, loss)

        return step

    assert_follows("method=epi_fcr epi_fcr.warmup=1 model.feature_scale=null", algorithm)


def test_masf():
    def clip(gradient):
        return gradient * min(1, 0.05 / gradient.norm())

    def soft_labels(logits):
        return (logits.mean(dim=0) / 2).softmax(dim=0)

    def triplet_loss(embeddings, y):
        distances, losses = (embeddings[:, None] - embeddings).square().sum(dim=2), []
        for anchor, positive in product(range(len(y)), repeat=2):
            if anchor != positive and y[anchor] == y[positive]:
                negatives = distances[anchor, y != y[anchor]]
                beyond = negatives[negatives > distances[anchor, positive]]
                negative = beyond.min() if len(beyond) else negatives.max()
                losses.append(F.relu(10 + distances[anchor, positive] - negative))
        return sum(losses) / len(losses)

    def algorithm(f, own):
        for_task, for_meta, for_metric = sgd(f), sgd(f), sgd(own.metric)

        def step(number, x, y, d, rng):
            held_out, inner = rng.permutation(3)[0], deepcopy(f)
            for_task.zero_grad()
            CE(f(x[d != held_out]), y[d != held_out]).backward()
            for stepped, parameter in zip(inner.parameters(), f.parameters(), strict=True):
                stepped.data, stepped.grad = parameter.data - 0.5 * clip(parameter.grad), None
            for_task.step()
            logits, loss = inner(x), 0
            for other, label in product(set(SOURCES) - {held_out}, range(4)):
                ours, theirs = ((d == source) & (y == label) for source in (held_out, other))
                if ours.any() and theirs.any():
                    p, q = soft_labels(logits[ours]), soft_labels(logits[theirs])
                    loss = loss + ((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 2 / 4 / 2
            descend(for_metric, loss + 2 * triplet_loss(own.metric(features(inner, x)), y))
            for stepped, parameter in zip(inner.parameters(), f.parameters(), strict=True):
                parameter.grad = clip(stepped.grad)
            for_meta.step()

        return step

    assert_follows("method=masf masf.inner_lr=0.5 masf.clip=0.05 masf.local=2", algorithm)


def test_masfs_global_loss_by_hand():
    _, trainer = make_trainer(CPU, "method=masf data.image_size=16")
    batch = make_batch(1, 16, CPU)
    batch.labels.copy_(torch.tensor([0, 0, 1, 0, 2, 2, 3, 3, 3]))  # only class 0 is in two sources
    logits = torch.zeros(9, 4)
    logits[0, 0] = 4 * np.log(3)  # so the first source's soft labels are ½, ⅙, ⅙, ⅙, and the second's are even
    found = trainer.learners["label"].objective.global_loss(
        logits, trainer.planner.plan(batch)[0].samples(), torch.tensor([0])
    )
    divergence = ((1 / 2 - 1 / 4) * np.log(2) + 3 * (1 / 6 - 1 / 4) * np.log(2 / 3)) / 2
    assert found.item() == pytest.approx(divergence / 4 / 2, rel=1e-5)


def slow_sinkhorn(a, b):
    cost = 1 - torch.stack([torch.stack([F.cosine_similarity(u, v, dim=0) for v in b]) for u in a])
    plan = torch.exp(-cost.detach() / 0.1)
    for _ in range(30):
        plan = plan / plan.sum(dim=0) / len(b)
        plan = plan / plan.sum(dim=1, keepdim=True) / len(a)
    return (plan * cost).sum()


def test_sinkhorn_nears_the_cheapest_assignment():
    first = torch.eye(6) + 0.1 * torch.randn(6, 6)
    second = first[torch.randperm(6)] + 0.3
    cost = 1 - F.cosine_similarity(first[:, None], second, dim=2)
    cheapest = cost[linear_sum_assignment(cost)].mean()
    assert cheapest <= l2a_ot.sinkhorn(first[None], second[None]) < cheapest + 0.03 < cost.mean() - 0.2


@pytest.fixture
def in_double():
    """Adam turns the rounding of a gradient that is nearly zero into a whole step."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_l2a_ot(in_double):
    def algorithm(f, own):
        g, critic = own.generator, own.critic
        for_g, for_f, for_critic = torch.optim.Adam(g.parameters(), 3e-4, (0.5, 0.999)), sgd(f), sgd(critic)

        def redrawn(images, code):
            return g(images, F.one_hot(torch.full((len(images),), code), 6).double())

        def step(number, x, y, d, rng):
            if number == 1:
                descend(for_f, CE(f(x), y))
                descend(for_critic, CE(critic(x), d))
                own.y_hat.load_state_dict(f.state_dict())
                return
            new = [redrawn(x[d == s], 3 + s) for s in SOURCES]
            seen = [features(critic, images) for images in new]
            apart = sum(slow_sinkhorn(seen[s], features(critic, x[d == s])) for s in SOURCES)
            apart = apart + sum(slow_sinkhorn(a, b) for a, b in combinations(seen, 2))
            cycle = sum((redrawn(new[s], s) - x[d == s]).abs().mean() for s in SOURCES)
            descend(for_g, (0.2 * cycle - 5 * apart) / 3 + 2 * CE(own.y_hat(torch.cat(new)), y))
            descend(for_f, 0.7 * CE(f(x), y) + 0.3 * CE(f(torch.cat(new).detach()), y))

        return step

    keys = "l2a_ot.warmup=1 l2a_ot.width=4 l2a_ot.cycle=0.2 l2a_ot.domain=5 l2a_ot.label=2 l2a_ot.alpha=0.3"
    assert_follows(f"method=l2a_ot {keys}", algorithm, tolerance=1e-5)


def test_metareg():
    def algorithm(f, own):
        network = own.network
        for_f, for_network, for_phi = sgd(f), sgd(network), torch.optim.Adam([own.phi], 0.01)

        def head_of(source):
            return network.head.weight[4 * source :][:4], network.head.bias[4 * source :][:4]

        def step(number, x, y, d, rng):
            if number > 2:
                return descend(for_f, CE(f(x), y) + (own.phi * f.head.weight.abs()).sum())
            z = features(network, x)
            descend(for_network, sum(CE(F.linear(z[d == s], *head_of(s)), y[d == s]) for s in SOURCES) / 3)
            a, b = rng.choice(3, size=2, replace=False)
            z, (weight, bias) = z.detach(), (tensor.detach() for tensor in head_of(a))
            for _ in range(2):  # by the gradient of a linear layer's cross-entropy, written out
                error = (F.linear(z[d == a], weight, bias).softmax(dim=1) - F.one_hot(y[d == a], 4)) / 3
                weight, bias = weight - 0.1 * (error.T @ z[d == a] + own.phi * weight.sign()), bias - 0.1 * error.sum(0)
            return descend(for_phi, CE(F.linear(z[d == b], weight, bias), y[d == b]))

        return step

    keys = "metareg.warmup=2 metareg.inner_steps=2 metareg.inner_lr=0.1 metareg.lr=0.01"
    assert_follows(f"method=metareg {keys}", algorithm, steps=4)


def test_ccsa():
    def algorithm(f, own):
        optimizer = sgd(f)

        def step(number, x, y, d, rng):
            z = features(f, x)
            pairs = [(y[a] == y[b], (z[a] - z[b]).norm()) for a, b in combinations(range(9), 2) if d[a] != d[b]]
            near = [distance**2 for is_alike, distance in pairs if is_alike]
            far = [F.relu(3 - distance) ** 2 for is_alike, distance in pairs if not is_alike]
            kept = min(3 * len(near), len(far))
            alignment = (sum(near) + kept * sum(far) / len(far)) / (len(near) + kept)
            descend(optimizer, 0.75 * CE(linear(f, z), y) + 0.25 * alignment)

        return step

    assert_follows("method=ccsa ccsa.margin=3", algorithm, steps=4)


def test_mmd_aae():
    def kernel(a, b):
        squared = (a[:, None] - b).square().sum(dim=2)
        return sum(torch.exp(-squared / (2 * sigma)).mean() for sigma in (1, 5, 10)) / 3

    def algorithm(f, own):
        for_model = sgd(f.backbone, own.encode, own.decode, own.classify)
        for_d = torch.optim.Adam(own.discriminator.parameters(), 1e-4)

        def step(number, x, y, d, rng):
            z = features(f, x)
            h = own.encode(z)
            pairs = combinations([h[d == s] for s in SOURCES], 2)
            mmd = sum(kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in pairs) / 3
            loss = CE(own.classify(h), y) + 0.5 * (own.decode(h) - z.detach()).square().mean() + 2 * mmd
            descend(for_model, loss + 0.3 * (own.discriminator(h) - 1).square().mean())
            prior = torch.from_numpy(rng.laplace(size=h.shape)).float()
            real, fake = own.discriminator(prior), own.discriminator(h.detach())
            descend(for_d, (real - 1).square().mean() + fake.square().mean())
            # The head that gives the two layers' logits, read off from their answers to 0 and to each unit vector.
            f.head.bias.data = own.classify(own.encode(torch.zeros(64))).detach()
            f.head.weight.data = (own.classify(own.encode(torch.eye(64))) - f.head.bias).T.detach()

        return step

    weights = "mmd_aae.reconstruction=0.5 mmd_aae.mmd=2 mmd_aae.adversary=0.3"
    assert_follows(f"method=mmd_aae mmd_aae.width=20 {weights}", algorithm)
