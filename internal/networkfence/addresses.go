package networkfence

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

type class struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Provisioner string `json:"provisioner"`
		Parameters  struct {
			ClusterID string `json:"clusterID"`
		} `json:"parameters"`
	} `json:"spec"`
}

// serves tells apart two Ceph clusters behind one driver.
func (c *class) serves(csi *corev1.CSIPersistentVolumeSource) bool {
	cluster := c.Spec.Parameters.ClusterID
	return csi != nil && csi.Driver == c.Spec.Provisioner && (cluster == "" || cluster == csi.VolumeAttributes["clusterID"])
}

// sidecar is a CSIAddonsNode. csi-addons deletes it once it has failed to reach the node.
type sidecar struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Driver struct {
			NodeID string `json:"nodeID"`
		} `json:"driver"`
	} `json:"spec"`
	Status struct {
		State   string `json:"state"`
		Classes []struct {
			Name    string `json:"networkFenceClassName"`
			Clients []struct {
				CIDRs []string `json:"cidrs"`
			} `json:"ClientDetails"`
		} `json:"networkFenceClientStatus"`
	} `json:"status"`
}

// start is new each time that the sidecar starts, or empty if it does not say.
func (s *sidecar) start() string {
	if at := s.Annotations["sidecar.csiaddons.openshift.io/lastUpdatedAt"]; at != "" {
		return s.Namespace + "/" + s.Name + "@" + at
	}
	return ""
}

// addresses are one node's, by class. They need not be the Node's own.
type addresses map[string][]string

func (a addresses) add(class string, cidrs []string) {
	a[class] = sets.List(sets.New(a[class]...).Insert(cidrs...))
}

// survey is what the cluster now says of every node's addresses.
type survey struct {
	nodes    []*corev1.Node
	clients  map[string]addresses
	sidecars []*sidecar
}

func clientsOf(all []*sidecar) map[string]addresses {
	clients := map[string]addresses{}
	for _, s := range all {
		node := s.Spec.Driver.NodeID
		if clients[node] == nil {
			clients[node] = addresses{}
		}
		for _, class := range s.Status.Classes {
			for _, client := range class.Clients {
				clients[node].add(class.Name, client.CIDRs)
			}
		}
	}
	return clients
}

func (f Fencer) survey(ctx context.Context) (s survey, err error) {
	err = kube.Together(
		func() (err error) {
			s.sidecars, err = sidecars.List(kube.Live(ctx), f.Client, "", kube.All)
			return err
		},
		func() (err error) { s.nodes, err = kube.Nodes.List(kube.Live(ctx), f.Client, "", kube.All); return err },
	)
	s.clients = clientsOf(s.sidecars)
	return s, err
}

// shared returns why fencing these addresses would not fence this node alone.
func (s survey) shared(node string, cidrs []string) string {
	for _, cidr := range cidrs {
		if _, err := netip.ParsePrefix(cidr); err != nil {
			return fmt.Sprintf("the node's address %.60q is not a CIDR", cidr)
		}
	}
	for _, other := range s.nodes {
		var held []string
		for _, address := range other.Status.Addresses {
			if ip, err := netip.ParseAddr(address.Address); err == nil {
				held = append(held, netip.PrefixFrom(ip, ip.BitLen()).String())
			}
		}
		for _, theirs := range s.clients[other.Name] {
			held = append(held, theirs...)
		}
		if other.Name != node && overlap(cidrs, held) {
			return fmt.Sprintf("the node's addresses %q hold node %s too", cidrs, other.Name)
		}
	}
	return ""
}

func overlap(these, those []string) bool {
	return slices.ContainsFunc(these, func(one string) bool {
		return slices.ContainsFunc(those, func(other string) bool {
			a, _ := netip.ParsePrefix(one) // What is not valid overlaps nothing.
			b, _ := netip.ParsePrefix(other)
			return a.Overlaps(b)
		})
	})
}

// record is what has been copied during one boot of a node.
type record struct {
	Addresses addresses `json:"addresses"`
	// Starts are those of the sidecars as last seen, and Earlier those of an earlier boot.
	Starts  []string `json:"starts,omitempty"`
	Earlier []string `json:"earlier,omitempty"`
}

// recordOf returns the record of that boot. One that cannot be decoded is none, and is replaced.
func recordOf(stored *corev1.ConfigMap, bootID string) record {
	var r record
	if stored == nil || json.Unmarshal([]byte(stored.Data["addresses"]), &r) != nil || r.Addresses == nil {
		return record{Addresses: addresses{}}
	}
	if stored.Data["bootID"] != bootID {
		return record{Addresses: addresses{}, Earlier: r.Starts}
	}
	return r
}

// learn adds what the node's sidecars say, and drops nothing: a mount may still use an
// address that they no longer give. A CSIAddonsNode keeps the last boot's addresses until
// its sidecar has started and been reached, so until then it establishes none.
func (r *record) learn(node string, all []*sidecar) {
	r.Starts = nil
	for _, s := range all {
		if s.Spec.Driver.NodeID != node {
			continue
		}
		if s.start() != "" {
			r.Starts = append(r.Starts, s.start())
		}
		for class, cidrs := range clientsOf([]*sidecar{s})[node] {
			if !slices.Contains(r.Earlier, s.start()) && (s.Status.State == "Connected" || len(r.Addresses[class]) > 0) {
				r.Addresses.add(class, cidrs)
			}
		}
	}
}

func (f Fencer) copied(ctx context.Context, node *corev1.Node) (record, *corev1.ConfigMap, error) {
	stored, err := kube.ConfigMaps.Get(kube.Live(ctx), f.Client, f.Namespace, copyName(node))
	return recordOf(stored, node.Status.NodeInfo.BootID), stored, err
}

func copyName(node *corev1.Node) string {
	return kube.Shorten("storage-clients." + node.Name)
}

// Copy stores a healthy node's addresses for the day that it dies, and returns the classes
// for which none is known.
func (f Fencer) Copy(ctx context.Context, node *corev1.Node) (unknown []string, err error) {
	all, err := sidecars.List(kube.Live(ctx), f.Client, "", kube.All)
	if err != nil {
		return nil, err
	}
	known, stored, err := f.copied(ctx, node)
	if err != nil {
		return nil, err
	}
	known.learn(node.Name, all)
	for _, class := range f.Classes {
		if len(known.Addresses[class]) == 0 {
			unknown = append(unknown, class)
		}
	}
	text, err := json.Marshal(known)
	data := map[string]string{"bootID": node.Status.NodeInfo.BootID, "addresses": string(text)}
	switch {
	case err != nil:
	case stored == nil:
		owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}
		_, err = kube.ConfigMaps.Create(ctx, f.Client, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Namespace: f.Namespace, Name: copyName(node), OwnerReferences: []metav1.OwnerReference{owner}}, Data: data,
		})
	case !maps.Equal(stored.Data, data):
		_, err = kube.ConfigMaps.Patch(ctx, f.Client, stored, kube.Fields{"data": data})
	}
	return unknown, err
}

// Admit implements [storagefence.Driver].
func (f Fencer) Admit(ctx context.Context, node *corev1.Node, outage string, pvs []*corev1.PersistentVolume) (map[string]storagefence.Offer, error) {
	usable, err := classes.GetEach(kube.Live(ctx), f.Client, "", f.Classes)
	if err != nil {
		return nil, err
	}
	known, _, err := f.copied(ctx, node)
	if err != nil {
		return nil, err
	}
	now, err := f.survey(ctx)
	if err != nil {
		return nil, err
	}
	known.learn(node.Name, now.sidecars)
	offers := map[string]storagefence.Offer{}
	for _, pv := range pvs {
		i := slices.IndexFunc(usable, func(c *class) bool { return c.serves(pv.Spec.CSI) })
		if i < 0 {
			continue
		}
		class := usable[i].Name
		cidrs := known.Addresses[class]
		offer := storagefence.Offer{Refusal: now.shared(node.Name, cidrs), Volume: storagefence.Volume{
			PV: pv.Name, Driver: pv.Spec.CSI.Driver, Handle: pv.Spec.CSI.VolumeHandle,
			ID: storagefence.ID(node.Name, outage, class), Class: class, CIDRs: cidrs,
		}}
		if len(cidrs) == 0 {
			offer.Refusal = fmt.Sprintf("no CSIAddonsNode has given the node's addresses for class %s during this boot", class)
		}
		offers[pv.Name] = offer
	}
	return offers, nil
}
