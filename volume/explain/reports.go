package explain

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func (e *Explainer) newInspector(s *snapshot) (*volume.Inspector, error) {
	backends := append([]volume.Backend{optionalLonghorn{e.longhorn, s}}, e.opts.Backends...)
	return volume.NewInspector(e.client.Host, volume.InspectOptions{Backends: backends, Evidence: s})
}

// optionalLonghorn lets a volume be followed as far as it can be seen.
type optionalLonghorn struct {
	*longhorn.Backend
	s *snapshot
}

func (o optionalLonghorn) Observe(ctx context.Context, handles ...string) (map[string]volume.BackendState, error) {
	states, err := o.Backend.Observe(ctx, handles...)
	// A wrong namespace matters only if something is stored on Longhorn.
	blocker, _ := kube.BlockerFor(err)
	if apierrors.IsForbidden(err) || blocker.Reason == belay.ReasonInvalidInput && !slices.ContainsFunc(all(o.s, kube.Volumes, "", kube.All), onLonghorn) {
		return nil, volume.ErrBackendAbsent
	}
	return states, err
}

func onLonghorn(pv *corev1.PersistentVolume) bool {
	return pv.Spec.CSI != nil && pv.Spec.CSI.Driver == longhorn.Driver
}

// survey returns a report on every volume, or none if they are hidden.
func (s *snapshot) survey() []volume.Report {
	if !s.isSurveyed {
		reports, err := s.inspector.All(s.ctx)
		s.known(err)
		s.surveyed, s.isSurveyed = reports, true
		for _, r := range reports {
			if r.Claim.State != "" {
				s.reports[r.Claim.NamespacedName] = r
			}
		}
	}
	return s.surveyed
}

// inspect returns a report on each claim that is known to exist, or not to.
func (s *snapshot) inspect(namespace string, claims ...string) (reports []volume.Report) {
	key := func(name string) types.NamespacedName { return types.NamespacedName{Namespace: namespace, Name: name} }
	unread := slices.DeleteFunc(slices.Clone(claims), func(name string) bool { _, read := s.reports[key(name)]; return read })
	if len(unread) > 0 && len(s.surveyed) == 0 {
		found, err := s.inspector.Claims(s.ctx, namespace, unread...)
		s.known(err)
		for _, r := range found {
			s.reports[r.Claim.NamespacedName] = r
		}
	}
	for _, name := range claims {
		if _, read := s.reports[key(name)]; !read {
			s.reports[key(name)] = s.claimAlone(key(name))
		}
		if r := s.reports[key(name)]; r.Claim.State != "" {
			reports = append(reports, r)
		}
	}
	return reports
}

// claimAlone reports on a claim that has no CSI volume, or whose volume is hidden.
func (s *snapshot) claimAlone(key types.NamespacedName) (r volume.Report) {
	pvc, known := get(s, kube.Claims, key.Namespace, key.Name)
	if !known {
		return volume.Report{}
	}
	var pv *corev1.PersistentVolume
	if pvc != nil {
		pv, known = get(s, kube.Volumes, "", pvc.Spec.VolumeName)
	}
	if r.Claim = volume.Follow(key, pvc, pv); !known {
		// The claim's own word is all there is.
		r.Claim.State = volume.ClaimBound
	}
	r.Volume.PV, r.PVMissing = r.Claim.Volume.PV, r.Claim.State == volume.ClaimPVMissing
	for _, pod := range s.usersOf(key) {
		r.Users = append(r.Users, volume.User{Pod: kube.Pods.RefTo(pod), Node: pod.Spec.NodeName, Stopped: kube.PodStopped(pod)})
	}
	return r
}

func (s *snapshot) usersOf(claim types.NamespacedName) []*corev1.Pod {
	if s.users[claim.Namespace] == nil {
		s.users[claim.Namespace] = map[string][]*corev1.Pod{}
		for _, pod := range all(s, kube.Pods, claim.Namespace, kube.All) {
			for _, name := range kube.PodClaims(pod) {
				s.users[claim.Namespace][name] = append(s.users[claim.Namespace][name], pod)
			}
		}
	}
	return s.users[claim.Namespace][claim.Name]
}

// seesUsers is false for a volume whose pods are out of sight, and would seem to have gone.
func (s *snapshot) seesUsers(r volume.Report) bool { return !s.omits(r.Volume.Claim.Namespace) }

// blockersOf is Report.Blockers, as far as it can be known.
func (s *snapshot) blockersOf(r volume.Report) []belay.Blocker {
	if s.seesUsers(r) {
		return r.Blockers()
	}
	s.hide(access{Namespace: r.Volume.Claim.Namespace})
	if r.Backend == nil {
		return nil
	}
	return r.Backend.Diagnose()
}

// subjectOf names a volume as its users know it.
func subjectOf(r volume.Report) belay.Ref {
	switch {
	case r.Claim.State != "":
		return kube.Claims.Ref(r.Claim.Namespace, r.Claim.Name)
	case r.Volume.Claim.Name != "":
		return kube.Claims.Ref(r.Volume.Claim.Namespace, r.Volume.Claim.Name)
	case r.Volume.PV == "" && r.Backend != nil:
		return r.Backend.Ref()
	case r.Volume.PV == "" && len(r.Attachments) > 0:
		return r.Attachments[0].Ref()
	}
	return kube.Volumes.Ref("", r.Volume.PV)
}
