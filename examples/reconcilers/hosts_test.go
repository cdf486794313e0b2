package reconcilers_test

import (
	"sync"
	"testing"

	"github.com/go-logr/logr"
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

func (s *site) startWrangler(recorder record.EventRecorder) *testbed.Client {
	account := s.account(migration.Owner)
	management, err := wrangler.NewManagement(account.Config(), recorder)
	s.Must(err)
	s.Must(wrangler.Register(s.t.Context(), management, wrangler.Options{Namespace: s.TokenNamespace, LonghornNamespace: s.LonghornNamespace}))
	s.Must(management.Start(s.t.Context(), 2))
	return account
}

func (s *site) startWorkqueue(role migration.Role) *testbed.Client {
	account, stopCh := s.account(role), s.t.Context().Done()
	host := account.Host()
	informers := dynamicinformer.NewDynamicSharedInformerFactory(host.Client, 0)
	controller, err := workqueue.New(workqueue.Config{
		Name: "workqueue-" + string(role), Role: role, Client: host.Client, Log: host.Log,
		Migrations:     informers.ForResource(kubevirt.VMIMs).Informer(),
		VMIs:           informers.ForResource(kubevirt.VMIs).Informer(),
		Pods:           informers.ForResource(corev1.SchemeGroupVersion.WithResource("pods")).Informer(),
		TokenNamespace: s.TokenNamespace, LonghornNamespace: s.LonghornNamespace,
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
