package main

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/bundle"
	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/heartbeat"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/pulse"
)

// session is what all commands share: the global flags, and the way to the cluster.
type session struct {
	printer
	kube *genericclioptions.ConfigFlags

	tokenNamespace, evidenceNamespace    string
	kubeVirtNamespace, longhornNamespace string
	fencingFile                          string
	bundlePath                           string

	// started is set once cobra has accepted the command line.
	started bool

	// One of config and bundle is set.
	config *rest.Config
	bundle *bundle.Bundle

	namespace  string
	host       belay.Host
	tokens     *cancellation.Manager
	fencing    fencingconfig.Config
	store      *fencing.Store
	heartbeats *heartbeat.Reader
	evidence   fencing.Reader
}

func newSession(streams genericiooptions.IOStreams) *session {
	kube := genericclioptions.NewConfigFlags(true)
	kube.CacheDir = nil // Nothing here uses discovery.
	return &session{printer: printer{IOStreams: streams}, kube: kube}
}

func (s *session) bind(flags *pflag.FlagSet) {
	s.kube.AddFlags(flags)
	flags.VarP(&s.format, "output", "o", "Print the result as json or yaml")
	flags.StringVar(&s.tokenNamespace, "token-namespace", leases.DefaultNamespace, "Where the tokens are")
	flags.StringVar(&s.evidenceNamespace, "evidence-namespace", evidence.DefaultNamespace, "Where fencing evidence and the fencers' Secrets are")
	flags.StringVar(&s.longhornNamespace, "longhorn-namespace", longhorn.DefaultNamespace, "Where Longhorn's objects are")
	flags.StringVar(&s.kubeVirtNamespace, "kubevirt-namespace", "", "Where the KubeVirt CR is (default anywhere)")
	flags.StringVar(&s.fencingFile, "fencing-config", "", "belay-controller's `file` of fencers and fencing policy")
}

// connected makes a command's body into its RunE.
func (s *session) connected(body func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		s.started = true
		err := s.connect()
		if s.bundle != nil {
			defer s.bundle.Close()
		}
		if err != nil {
			return err
		}
		var background sync.WaitGroup
		defer background.Wait()
		ctx, stop := context.WithCancel(command.Context())
		defer stop()
		if s.heartbeats != nil {
			// A reader that fails says so in each answer.
			background.Go(func() { _ = s.heartbeats.Run(ctx) })
		}
		if err = body(ctx, args); s.bundle != nil && apierrors.IsForbidden(err) {
			return fmt.Errorf("%w. %s", err, bundle.Include)
		}
		return err
	}
}

// connect makes no request.
func (s *session) connect() (err error) {
	open := s.openCluster
	if s.bundlePath != "" {
		open = s.openBundle
	}
	if err := open(); err != nil {
		return err
	}
	if err := s.checkNamespaces(); err != nil {
		return err
	}
	s.host.Name, s.host.LonghornNamespace = programName, s.longhornNamespace
	if s.tokens, err = cancellation.NewManager(s.host, cancellation.Options{Namespace: s.tokenNamespace}); err != nil {
		return err
	}
	if s.fencingFile != "" {
		if s.fencing, err = fencingconfig.Load(s.fencingFile); err != nil {
			return fail(exitUsage, "%w", err)
		}
	}
	s.store, s.heartbeats, err = s.fencing.Store(s.host, s.evidenceNamespace)
	s.evidence = optionalEvidence{s}
	return err
}

func (s *session) openCluster() (err error) {
	if s.config, err = s.kube.ToRESTConfig(); err == nil {
		s.namespace, _, err = s.kube.ToRawKubeConfigLoader().Namespace()
	}
	if err != nil {
		return fmt.Errorf("read the kubeconfig: %w", err)
	}
	s.config.QPS, s.config.UserAgent, s.config.WarningHandler = -1, programName, rest.NoWarnings{}
	s.host.Client, err = dynamic.NewForConfig(s.config)
	return err
}

func (s *session) bindBundle(flags *pflag.FlagSet) {
	flags.StringVar(&s.bundlePath, "bundle", "", "Read Harvester's support bundle at this `path`, zipped or unpacked, and no cluster")
}

func (s *session) openBundle() (err error) {
	if s.bundle, err = bundle.Open(s.bundlePath); err == nil {
		s.host.Client, s.namespace = s.bundle, cmp.Or(*s.kube.Namespace, metav1.NamespaceDefault)
	}
	return err
}

func (s *session) checkNamespaces() error {
	for _, flag := range []struct{ name, value string }{
		{"namespace", s.namespace}, {"token-namespace", s.tokenNamespace}, {"evidence-namespace", s.evidenceNamespace},
		{"longhorn-namespace", s.longhornNamespace}, {"kubevirt-namespace", s.kubeVirtNamespace},
	} {
		if flag.value != "" && len(validation.IsDNS1123Label(flag.value)) > 0 {
			return fail(exitUsage, "--%s: %q is not the name of a namespace", flag.name, flag.value)
		}
	}
	if s.tokenNamespace == s.evidenceNamespace {
		return fail(exitUsage, "--evidence-namespace must differ from --token-namespace: whoever can write there can have disks released")
	}
	return nil
}

// readEvidence first gives the heartbeat of an unready node the time to show. Until it
// does, it vetoes all evidence, and this process has only just begun to watch it.
func (s *session) readEvidence(ctx context.Context, node string) (*fencing.Evidence, error) {
	if s.heartbeats != nil {
		s.awaitHeartbeat(ctx, node)
	}
	return s.store.Evidence(ctx, node)
}

func (s *session) awaitHeartbeat(ctx context.Context, name string) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	switch target, err := s.store.Target(ctx, name); {
	case err != nil, target != nil && isReady(target.Node):
		return
	case target != nil:
		node = target.Node
	}
	longest := 2 * cmp.Or(time.Duration(s.fencing.Heartbeat.Window), 10*time.Second)
	_ = wait.PollUntilContextTimeout(ctx, shortPause, longest, true, func(ctx context.Context) (bool, error) {
		beat, err := pulse.Read(ctx, s.heartbeats, node)
		return beat != pulse.Unknown, err
	})
}

// optionalEvidence lets someone work who may not read evidence. That errs on the
// safe side: without evidence, nothing is forced.
type optionalEvidence struct{ *session }

func (o optionalEvidence) Evidence(ctx context.Context, node string) (*fencing.Evidence, error) {
	evidence, err := o.readEvidence(ctx, node)
	if apierrors.IsForbidden(err) {
		o.warn(fmt.Errorf("you may not read the evidence in namespace %s, so no node counts as fenced", o.evidenceNamespace))
		return nil, nil
	}
	return evidence, err
}

// user returns the name by which the cluster knows the caller, if it will say.
func (s *session) user(ctx context.Context) string {
	reviews := schema.GroupVersionResource{Group: "authentication.k8s.io", Version: "v1", Resource: "selfsubjectreviews"}
	review := &unstructured.Unstructured{}
	review.SetGroupVersionKind(reviews.GroupVersion().WithKind("SelfSubjectReview"))
	review, err := s.host.Client.Resource(reviews).Create(ctx, review, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil {
		if name, _, _ := unstructured.NestedString(review.Object, "status", "userInfo", "username"); name != "" {
			return name
		}
	}
	return programName
}
