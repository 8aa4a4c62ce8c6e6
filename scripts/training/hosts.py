"""The flags with which a launch script joins the other hosts of its job."""

import jax
import numpy as np
from absl import flags

FLAGS = flags.FLAGS


def define_flags() -> None:
    flags.DEFINE_bool("distributed", False, "Join the other hosts of a TPU pod or a Slurm job.")
    flags.DEFINE_string("coordinator_address", None, "Elsewhere: HOST:PORT of process 0.")
    flags.DEFINE_integer("num_processes", None, "With --coordinator_address: how many there are.")
    flags.DEFINE_integer("process_id", None, "With --coordinator_address: which one this is.")


def join() -> None:
    if FLAGS.coordinator_address:
        place = FLAGS.coordinator_address, FLAGS.num_processes, FLAGS.process_id
        if None in place:
            raise ValueError("--coordinator_address needs --num_processes and --process_id.")
        jax.distributed.initialize(*place, cluster_detection_method="deactivate")
    elif FLAGS.distributed:
        jax.distributed.initialize()


def replicated_here() -> jax.NamedSharding:
    """The sharding of a copy on each of this host's own devices."""
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.local_devices()), ("i",)), jax.P())
