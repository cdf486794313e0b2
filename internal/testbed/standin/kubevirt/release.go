package kubevirt

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/belay-k8s/belay/internal/testbed/crds"
)

// Release is a KubeVirt release whose behaviour can be played.
type Release string

const (
	// V1_1 leaves a Running VMI alone when its launcher vanishes, sets
	// "completed" on failure and ahead of the change of node, copies any
	// migration's state into a final VMIM, names the VMI's finalizer without a
	// prefix, allows 800 s per GiB, and lacks evacuate/cancel.
	V1_1 Release = "v1.1.1"
	// V1_7 is the recorded release. Once the ports are published, only a
	// handler says that a migration has failed.
	V1_7 Release = "v1.7.4"
	// V1_8 has virt-controller mark the VMI's state as failed and completed for
	// any Failed migration that has no end yet, wherever the guest is. No handler
	// reports after that: the target's stops its launcher, guest or no guest.
	V1_8 Release = "v1.8.4"
	// V1_9 does so even after the end, with the reason "Target pod is down". Its
	// source handler sets "completed" on failure too, and never shows "Aborting".
	V1_9 Release = "v1.9.0"
)

// Releases are those that a whole run can play.
var Releases = []Release{V1_7, V1_8, V1_9}

// DefaultRelease returns the release that $BELAY_KUBEVIRT names, as "1.9" or
// "v1.9.0", or else V1_7. A real virt-controller's must be named.
func DefaultRelease() (Release, error) {
	name := os.Getenv("BELAY_KUBEVIRT")
	if name == "" && crds.VirtController() != "" {
		return "", errors.New("BELAY_VIRT_CONTROLLER is set: set BELAY_KUBEVIRT to its release, such as 1.9, so that the played handlers match")
	}
	if name == "" {
		return V1_7, nil
	}
	i := slices.IndexFunc(Releases, func(r Release) bool { return name == string(r) || "v"+name == r.minor() })
	if i < 0 {
		return "", fmt.Errorf("BELAY_KUBEVIRT is %q: want one of %v, or its short form, such as 1.9", name, Releases)
	}
	return Releases[i], nil
}

// ErrOtherRelease is what Start returns for a release other than the real
// virt-controller's. A test skips on it.
var ErrOtherRelease = errors.New("the real virt-controller is of another release")

// orDefault returns the release that a world runs when its test asks for r.
func (r Release) orDefault() (Release, error) {
	named, err := DefaultRelease()
	if err == nil && r != "" && r != named && crds.VirtController() != "" {
		err = fmt.Errorf("the test needs KubeVirt %s, and %w: %s", r, ErrOtherRelease, named)
	}
	return cmp.Or(r, named), err
}

func (r Release) minor() string { return string(r[:strings.LastIndex(string(r), ".")]) }

func (k *KubeVirt) legacy() bool { return k.opts.Release == V1_1 }
