package auth

import (
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	oldreflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1alpha"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// audience is who may use an RPC or a route. The zero value is nobody.
type audience uint

const (
	services audience = 1 << iota
	authors
	viewers
	deployers
	operators
	// public needs no token, but refuses one that is wrong.
	public
	// probes looks at no token, so that it works without the database.
	probes
)

var audienceOf = map[pb.Role]audience{
	pb.Role_ROLE_SERVICE:  services,
	pb.Role_ROLE_AUTHOR:   authors,
	pb.Role_ROLE_VIEWER:   viewers,
	pb.Role_ROLE_DEPLOYER: deployers,
	pb.Role_ROLE_OPERATOR: operators,
}

// Rules is keyed by an RPC's full name or a route's pattern. What is not listed is closed.
var Rules = map[string]audience{
	pb.Ledger_RecordAttempt_FullMethodName:   services,
	pb.Ledger_Claim_FullMethodName:           services,
	pb.Ledger_Renew_FullMethodName:           services,
	pb.Ledger_Complete_FullMethodName:        services,
	pb.Ledger_Inspect_FullMethodName:         services,
	pb.Ledger_Attach_FullMethodName:          services,
	pb.Ledger_Resolve_FullMethodName:         services | operators,
	pb.Ledger_Status_FullMethodName:          services | viewers | operators,
	pb.Ledger_ListOperations_FullMethodName:  services | viewers | operators,
	pb.Ledger_ListSettlements_FullMethodName: services | viewers | operators,
	pb.Ledger_Erase_FullMethodName:           operators,
	// Each item also needs the rule of its own RPC.
	pb.Ledger_Batch_FullMethodName: services | viewers | operators,

	// A search and its answer span every step, so no service may ask.
	pb.Ledger_FindOperations_FullMethodName: viewers | operators,

	pb.Registry_RegisterSteps_FullMethodName: deployers | operators,
	pb.Registry_RetireStep_FullMethodName:    deployers | operators,
	pb.Registry_PauseStep_FullMethodName:     operators,
	pb.Registry_ResumeStep_FullMethodName:    operators,
	pb.Registry_GetStep_FullMethodName:       public,
	pb.Registry_ListSteps_FullMethodName:     public,
	pb.Registry_ListRevisions_FullMethodName: public,
	pb.Registry_FollowSteps_FullMethodName:   public,

	pb.Threads_ListPosts_FullMethodName: public,
	pb.Threads_AddPost_FullMethodName:   authors | operators,
	pb.Auditor_Audit_FullMethodName:     viewers | operators,

	pb.Access_CreateToken_FullMethodName:         operators,
	pb.Access_CreateExpiringToken_FullMethodName: operators,
	pb.Access_ListTokens_FullMethodName:          operators,
	pb.Access_RevokeToken_FullMethodName:         operators,

	healthpb.Health_Check_FullMethodName: probes,
	healthpb.Health_List_FullMethodName:  probes,
	healthpb.Health_Watch_FullMethodName: probes,

	reflectionpb.ServerReflection_ServerReflectionInfo_FullMethodName:    public,
	oldreflectionpb.ServerReflection_ServerReflectionInfo_FullMethodName: public,

	"GET /healthz": probes,
	"GET /readyz":  probes,
	"GET /metrics": probes,

	// The pages. Each call that a page makes also needs the rule of its RPC.
	"GET /{$}":                         public,
	"GET /workflows/{workflow}":        public,
	"GET /workflows/{workflow}/export": public,
	"POST /workflows/{workflow}":       authors | operators,
	"POST /steps/pause":                operators,
	"POST /steps/resume":               operators,
	"GET /operations":                  viewers | operators,
	"GET /operation":                   viewers | operators,
	"POST /operation":                  operators,
	"GET /audit":                       viewers | operators,
	"GET /find":                        viewers | operators,
	"GET /sign-in":                     public,
	"POST /sign-in":                    public,
	"POST /sign-out":                   probes,
	"GET /assets/{file}":               probes,
	"GET /":                            public,
}

func forbidden(format string, args ...any) error {
	return rpcerr.New(pb.Reason_REASON_FORBIDDEN, format, args...)
}

// May applies the rule of an RPC or a route.
func (id Identity) May(target string) error {
	switch allowed := Rules[target]; {
	case allowed == 0:
		return forbidden("%s is open to nobody", target)
	case id.Trusted, allowed&(public|probes|audienceOf[id.role]) != 0:
		return nil
	}
	return forbidden("a token with the role %s may not use %s", enum.Word(id.role), target)
}
