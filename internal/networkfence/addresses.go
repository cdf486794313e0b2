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
		Classes []struct {
			Name    string `json:"networkFenceClassName"`
			Clients []struct {
				CIDRs []string `json:"cidrs"`
			} `json:"ClientDetails"`
		} `json:"networkFenceClientStatus"`
	} `json:"status"`
}

// addresses are one node's, by class. They need not be the Node's own.
type addresses map[string][]string

func (a addresses) add(class string, cidrs []string) {
	a[class] = sets.List(sets.New(a[class]...).Insert(cidrs...))
}

// survey is what the cluster now says of every node's addresses.
type survey struct {
	nodes   []*corev1.Node
	clients map[string]addresses
}

func (f Fencer) readClients(ctx context.Context) (map[string]addresses, error) {
	all, err := sidecars.List(kube.Live(ctx), f.Client, "", kube.All)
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
	return clients, err
}

func (f Fencer) survey(ctx context.Context) (s survey, err error) {
	err = kube.Together(
		func() (err error) { s.clients, err = f.readClients(ctx); return err },
		func() (err error) { s.nodes, err = kube.Nodes.List(kube.Live(ctx), f.Client, "", kube.All); return err },
	)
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

// copied returns the addresses that were copied during the node's present boot. A copy
// that cannot be decoded is none, and is replaced.
func (f Fencer) copied(ctx context.Context, node *corev1.Node) (addresses, *corev1.ConfigMap, error) {
	stored, err := kube.ConfigMaps.Get(kube.Live(ctx), f.Client, f.Namespace, copyName(node))
	var known addresses
	if stored == nil || stored.Data["bootID"] != node.Status.NodeInfo.BootID || json.Unmarshal([]byte(stored.Data["addresses"]), &known) != nil || known == nil {
		return addresses{}, stored, err
	}
	return known, stored, nil
}

func copyName(node *corev1.Node) string {
	return kube.Shorten("storage-clients." + node.Name)
}

// Copy stores a healthy node's addresses for the day that it dies, and returns the classes
// for which none is known.
func (f Fencer) Copy(ctx context.Context, node *corev1.Node) (unknown []string, err error) {
	clients, err := f.readClients(ctx)
	if err != nil {
		return nil, err
	}
	known, stored, err := f.copied(ctx, node)
	if err != nil {
		return nil, err
	}
	for _, class := range f.Classes {
		// A sidecar that restarts takes no address with it.
		if now := clients[node.Name][class]; len(now) > 0 {
			known[class] = now
		} else if len(known[class]) == 0 {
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
	offers := map[string]storagefence.Offer{}
	for _, pv := range pvs {
		i := slices.IndexFunc(usable, func(c *class) bool { return c.serves(pv.Spec.CSI) })
		if i < 0 {
			continue
		}
		class := usable[i].Name
		known.add(class, now.clients[node.Name][class])
		offer := storagefence.Offer{Refusal: now.shared(node.Name, known[class]), Volume: storagefence.Volume{
			PV: pv.Name, Driver: pv.Spec.CSI.Driver, Handle: pv.Spec.CSI.VolumeHandle,
			ID: storagefence.ID(node.Name, outage, class), Class: class, CIDRs: known[class],
		}}
		if len(known[class]) == 0 {
			offer.Refusal = fmt.Sprintf("no CSIAddonsNode has given the node's addresses for class %s during this boot", class)
		}
		offers[pv.Name] = offer
	}
	return offers, nil
}
