package standin

import (
	"context"
	"encoding/pem"
	"fmt"
	"sync/atomic"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/ptr"
)

// Admit registers webhooks for this world's objects, and returns once the API
// server calls them. They go down and come back together.
func (w *World) Admit(hooks ...Webhook) (*Webhooks, error) {
	group := &Webhooks{}
	for _, mutating := range []bool{true, false} {
		var ofKind []Webhook
		for _, hook := range hooks {
			if hook.Mutating == mutating {
				ofKind = append(ofKind, hook)
			}
		}
		if len(ofKind) == 0 {
			continue
		}
		if err := w.register(ofKind, group); err != nil {
			return nil, fmt.Errorf("register webhook %s: %w", ofKind[0].Name, err)
		}
	}
	return group, nil
}

// register creates one configuration. The API server loads it a moment later,
// all at once, so a probe that rides along tells when it is in force.
func (w *World) register(hooks []Webhook, group *Webhooks) error {
	name := w.Unique(fmt.Sprint("webhooks-", w.admission.serial.Add(1)))
	probeLabels := map[string]string{"probe": name}
	var probed atomic.Bool
	probe := w.route(name, &Webhooks{}, Webhook{
		Name:   "probe.testbed.belay.test",
		Rules:  []registrationv1.RuleWithOperations{Rule("", "configmaps", registrationv1.Create)},
		Handle: func(context.Context, *Request) error { probed.Store(true); return nil },
	})
	probe.ObjectSelector = &metav1.LabelSelector{MatchLabels: probeLabels}
	entries := []registrationv1.ValidatingWebhook{probe}
	for _, hook := range hooks {
		entries = append(entries, w.route(name, group, hook))
	}
	if err := w.configure(name, hooks[0].Mutating, entries); err != nil {
		return err
	}
	configMaps := w.As("testbed").Kube.CoreV1().ConfigMaps(w.Namespace)
	return wait.PollUntilContextTimeout(w.ctx, 10*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: probeLabels}}
		_, err := configMaps.Create(ctx, object, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return probed.Load(), err
	})
}

func (w *World) route(configuration string, group *Webhooks, hook Webhook) registrationv1.ValidatingWebhook {
	path := "/" + configuration + "/" + hook.Name
	w.admission.mux.Handle(path, w.serveWebhook(hook, group))
	return registrationv1.ValidatingWebhook{
		Name:  hook.Name,
		Rules: hook.Rules,
		ClientConfig: registrationv1.WebhookClientConfig{
			URL:      ptr.To(w.admission.URL + path),
			CABundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: w.admission.Certificate().Raw}),
		},
		NamespaceSelector:       &metav1.LabelSelector{MatchLabels: map[string]string{CellLabel: w.Name}},
		SideEffects:             ptr.To(registrationv1.SideEffectClassNoneOnDryRun),
		TimeoutSeconds:          ptr.To[int32](30),
		AdmissionReviewVersions: []string{"v1"},
	}
}

func (w *World) configure(name string, mutating bool, entries []registrationv1.ValidatingWebhook) error {
	api := w.As("testbed").Kube.AdmissionregistrationV1()
	meta := metav1.ObjectMeta{Name: name}
	remove := api.ValidatingWebhookConfigurations().Delete
	var err error
	if mutating {
		configuration := &registrationv1.MutatingWebhookConfiguration{ObjectMeta: meta}
		for _, e := range entries {
			configuration.Webhooks = append(configuration.Webhooks, registrationv1.MutatingWebhook{
				Name: e.Name, Rules: e.Rules, ClientConfig: e.ClientConfig,
				NamespaceSelector: e.NamespaceSelector, ObjectSelector: e.ObjectSelector,
				SideEffects: e.SideEffects, TimeoutSeconds: e.TimeoutSeconds, AdmissionReviewVersions: e.AdmissionReviewVersions,
			})
		}
		remove = api.MutatingWebhookConfigurations().Delete
		_, err = api.MutatingWebhookConfigurations().Create(w.ctx, configuration, metav1.CreateOptions{})
	} else {
		configuration := &registrationv1.ValidatingWebhookConfiguration{ObjectMeta: meta, Webhooks: entries}
		_, err = api.ValidatingWebhookConfigurations().Create(w.ctx, configuration, metav1.CreateOptions{})
	}
	w.OnClose(func() { _ = remove(w.Cluster.ctx, name, metav1.DeleteOptions{}) })
	return err
}
