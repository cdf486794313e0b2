package reconcilers_test

import (
	"sync"
	"testing"

	"github.com/go-logr/logr"
	"github.com/rancher/wrangler/v3/pkg/generated/controllers/core"
	"github.com/rancher/wrangler/v3/pkg/generic"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/examples/reconcilers/controllerruntime"
	"github.com/belay-k8s/belay/examples/reconcilers/workqueue"
	"github.com/belay-k8s/belay/examples/reconcilers/wrangler"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestMain(m *testing.M) {
	log.SetLogger(logr.Discard())
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "longhorn", "harvester"}})
}

// site starts hosts. They watch every namespace, so its tests run one at a time.
type site struct {
	*rig.Site
	t       *testing.T
	running sync.WaitGroup
}

func newSite(t *testing.T) *site {
	s := &site{Site: rig.NewSite(testbed.NewCell(t, testbed.CellOptions{})), t: t}
	t.Cleanup(s.running.Wait)
	return s
}

// account has the rights of the roles, and no others but its informers'.
func (s *site) account(roles ...migration.Role) *testbed.Client {
	files := []string{"tokens", "example-informers"}
	for _, role := range roles {
		files = append(files, "migration-"+string(role))
	}
	return s.Client(files...)
}

// startWrangler starts a replica of Harvester, which is a cluster administrator.
func (s *site) startWrangler(config wrangler.Config) (*wrangler.Belay, *testbed.Client) {
	account := s.Client(testbed.Admin)
	core, err := core.NewFactoryFromConfig(account.Config())
	s.Must(err)
	v1 := core.Core().V1()
	config.RestConfig, config.Lend = account.Config(), []generic.ControllerMeta{v1.Node(), v1.PersistentVolumeClaim(), v1.PersistentVolume()}
	config.Tokens.Namespace, config.LonghornNamespace, config.Migrations.Namespace = s.TokenNamespace, s.LonghornNamespace, s.Namespace
	replica, err := wrangler.Register(s.t.Context(), config)
	s.Must(err)
	s.Must(core.Start(s.t.Context(), 1))
	return replica, account
}

func (s *site) startOwner(recorder record.EventRecorder) *testbed.Client {
	_, account := s.startWrangler(wrangler.Config{Recorder: recorder, Migrations: migration.Options{Roles: []migration.Role{migration.Owner}}})
	return account
}

func (s *site) startWorkqueue(roles ...migration.Role) *testbed.Client {
	account, stopCh := s.account(roles...), s.t.Context().Done()
	host := account.Host()
	informers := dynamicinformer.NewDynamicSharedInformerFactory(host.Client, 0)
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: s.TokenNamespace})
	s.Must(err)
	s.running.Go(func() { _ = tokens.Run(s.t.Context()) })
	controller, err := workqueue.New(workqueue.Config{
		Name: "workqueue", Roles: roles, Tokens: tokens, Client: host.Client, Log: host.Log,
		Migrations:        informers.ForResource(kubevirt.VMIMs).Informer(),
		VMIs:              informers.ForResource(kubevirt.VMIs).Informer(),
		Pods:              informers.ForResource(corev1.SchemeGroupVersion.WithResource("pods")).Informer(),
		LonghornNamespace: s.LonghornNamespace,
	})
	s.Must(err)
	informers.Start(stopCh)
	s.running.Go(func() {
		controller.Run(2, stopCh)
		informers.Shutdown()
	})
	return account
}

func (s *site) startControllerRuntime(roles ...migration.Role) *testbed.Client {
	account := s.account(roles...)
	mgr, err := manager.New(account.Config(), manager.Options{
		Logger: account.Host().Log, Metrics: server.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: new(true)},
	})
	s.Must(err)
	reconciler := &controllerruntime.Reconciler{
		Tokens:     cancellation.Options{Namespace: s.TokenNamespace},
		Migrations: migration.Options{Roles: roles, LonghornNamespace: s.LonghornNamespace},
	}
	s.Must(reconciler.SetupWithManager(mgr))
	s.running.Go(func() {
		if err := mgr.Start(s.t.Context()); err != nil {
			s.t.Errorf("the manager ended with: %v", err)
		}
	})
	return account
}
