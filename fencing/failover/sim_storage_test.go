package failover

import (
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

// The model's backend takes a while over a fence, and can fence every disk but one. What
// Longhorn does meanwhile has a simulation of its own, in internal/longhorn.
const (
	simDriver   = "sim"
	unfenceable = "vm-1"
	fenceTime   = 3 * tick
)

// cut is a backend's fence of one volume against one machine.
type cut struct {
	from time.Time
	boot string
}

func (w *world) isCut(m *machine, name string) bool {
	c, ok := m.cuts[name]
	return ok && !w.clock.Now().Before(c.from)
}

func simPV(name string) *corev1.PersistentVolume {
	csi := &corev1.CSIPersistentVolumeSource{Driver: simDriver, VolumeHandle: name}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.PersistentVolumeSpec{PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: csi}},
	}
}

func (w *world) observeStorage(c *simController, m *machine, s *snapshot) {
	st := &s.storage
	st.attached, st.offers = map[string]bool{}, map[string]storagefence.Offer{}
	for _, name := range m.attachments {
		st.attached[kube.AttachmentName(simDriver, name, m.name)] = true
	}
	for _, pod := range m.pods {
		if isLauncher(pod) {
			st.users = append(st.users, user{pod: pod, disks: []disk{{name: pod.Name, pv: simPV(pod.Name)}}})
		}
		if pod.Name != unfenceable {
			st.offers[pod.Name] = storagefence.Offer{Volume: storagefence.Volume{PV: pod.Name, Driver: simDriver, Handle: pod.Name}}
		}
	}
	if m.fence != nil {
		ended := m.fence.Ended(m.node)
		st.steps = make([][]storagefence.Step, len(m.fence.Workloads))
		for i, workload := range m.fence.Workloads {
			if ended || !workload.Released {
				st.steps[i] = []storagefence.Step{w.nextStep(m, workload.Volumes[0], ended)}
			}
		}
	}
	c.memory.placeStorage(c.policy, s)
}

func (w *world) nextStep(m *machine, v storagefence.Volume, ended bool) storagefence.Step {
	ref := kube.Volumes.Ref("", v.PV)
	switch _, asked := m.cuts[v.PV]; {
	case ended && asked:
		return storagefence.Step{Stage: storagefence.Begun, Write: &engine.Write{Action: belay.Action{Verb: "unfence", Object: ref}}}
	case ended && v.Proven:
		return storagefence.Step{Stage: storagefence.Lifted}
	case ended:
		return storagefence.Step{}
	case !asked:
		return storagefence.Step{Write: &engine.Write{Action: belay.Action{Verb: "fence", Object: ref}}}
	case !w.isCut(m, v.PV):
		return storagefence.Waiting(storagefence.Begun, ref, "Wait.", "It is slow.")
	case v.Proven:
		return storagefence.Step{Stage: storagefence.Holds}
	}
	return storagefence.Step{Stage: storagefence.Proven}
}

var errNotStorage = errors.New("the write is not about the storage")

// makeStorage confirms a write as acting does, holds it to the ground truth, and makes it.
func (w *world) makeStorage(c *simController, m *machine, s snapshot, write write) error {
	same := m.node != nil && m.outage() == s.outage
	if write.verb.needsFence() && (m.fence != s.storage.fence || m.fence.Ended(m.node) != m.fence.Ended(s.node)) ||
		!same && (write.first || write.verb == beginFence || write.verb == markUnmounted) {
		return kube.ErrChanged
	}
	switch write.verb {
	case beginFence:
		if why := w.forbidsStorageFence(c, m); why != "" {
			w.fail("the storage of %s is fenced, though %s", m.name, why)
		}
		m.fence = &write.fence
	case saveFence:
		if m.fence = &write.fence; len(write.fence.Workloads) == 0 {
			m.fence = nil
		}
	case addStorageTaint:
		m.node.Spec.Taints = append(slices.Clone(m.node.Spec.Taints), storageTaint)
	case removeStorageTaint:
		if len(m.cuts) > 0 {
			w.fail("%s loses its taint, with the fences %v", m.name, m.cuts)
		}
		m.node.Spec.Taints = slices.DeleteFunc(slices.Clone(m.node.Spec.Taints), isStorageTaint)
	case fenceVolume:
		name := write.backend.Object.Name
		if write.first && !w.majority(c.LookAfter+lockRenewal+tick, anyMachine) {
			w.fail("the fence of %s begins, though too few nodes are healthy", m.name)
		}
		if write.backend.Verb == "unfence" {
			if m.cuts[name].boot == m.realBootID() && m.guests[name] {
				w.fail("%s is unfenced without a reboot", m.name)
			}
			delete(m.cuts, name)
		} else if m.cuts[name] = (cut{w.clock.Now().Add(fenceTime), m.realBootID()}); kube.NodeReady(m.node) || name == unfenceable {
			w.fail("%s is taken from %s, which is Ready or must keep it", name, m.name)
		}
	case releaseFencedPod:
		if m.guests[write.pod.Name] && !w.isCut(m, write.pod.Name) {
			w.fail("pod %s is deleted, and can still write", write.pod.Name)
		}
		m.pods = slices.DeleteFunc(m.pods, func(pod *corev1.Pod) bool { return pod == write.pod })
		w.homeless = append(w.homeless, write.pod.Name)
	case markUnmounted:
		m.node.Status.VolumesInUse = slices.DeleteFunc(slices.Clone(m.node.Status.VolumesInUse), func(name corev1.UniqueVolumeName) bool {
			return slices.Contains(write.unmounted, name)
		})
	default:
		return errNotStorage
	}
	w.seen[string(write.verb)]++
	return nil
}

func (w *world) forbidsStorageFence(c *simController, m *machine) string {
	if why := w.forbidsAnyFence(c, m); why != "" {
		return why
	}
	for i := range c.Fencers {
		believed := m.beliefs.Sources[simFencers[i]]
		if c.PowerOff && !m.journal.Exhausted && m.faults[i] == sound && !m.told[i].lied && believed.ReadOn != "" && believed.ReadOff == "" {
			return "a believed power source has not been tried"
		}
	}
	return ""
}

// settleStorage is what a kubelet that hears of deleted pods does, and what Kubernetes
// does about a volume that a node no longer reports.
func (w *world) settleStorage(m *machine) {
	if m.node == nil || w.apiDown || !w.controllers[0].fencesStorage() {
		return
	}
	if m.alive() {
		m.node.Status.VolumesInUse = nil
		for name := range m.guests {
			if !m.hasPod(name) {
				delete(m.guests, name)
			}
		}
		for _, pod := range m.pods {
			m.node.Status.VolumesInUse = append(m.node.Status.VolumesInUse, kube.UniqueVolumeName(simDriver, pod.Name))
		}
	}
	unwanted := func(name string) bool {
		return !m.hasPod(name) && !kube.InUseOn(simDriver, name, m.node) && m.fence != nil
	}
	m.tickets, m.attachments = slices.DeleteFunc(m.tickets, unwanted), slices.DeleteFunc(m.attachments, unwanted)
}
